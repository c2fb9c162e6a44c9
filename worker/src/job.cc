#include "gradcoord/worker/job.h"

#include <algorithm>
#include <utility>

#include "context.h"
#include "gradcoord/core/arguments.h"
#include "gradcoord/core/text.h"
#include "gradcoord/proto/convert.h"
#include "gradcoord/worker/lone_step.h"

namespace gradcoord {

absl::StatusOr<Job> Connect(JobOptions options, std::shared_ptr<void> kept) {
  auto context = std::make_shared<worker::Context>();
  context->kept.store(std::move(kept));
  const absl::StatusOr<std::optional<int>> threads = ThreadsOverride(ErrorKind::kJoin);
  if (!threads.ok()) return threads.status();
  context->threads_override = *threads;
  // The user's hook may need a lock that a thread holds while it waits for a stream.
  context->interrupted = options.interrupted;
  options.interrupted = [own = context->interrupted] {
    const worker::QueuedRound* round = worker::Relay::Running();
    return round != nullptr ? round->is_interrupted() : own && own();
  };
  auto connection = client::Connection::Open(std::move(options));
  if (!connection.ok()) return connection.status();
  context->connection = *std::move(connection);
  return Job(context);
}

Job::Job(const std::shared_ptr<worker::Context>& context)
    : Group({context, context->connection->joined().rank(),
             context->connection->joined().world_size()}) {}

Job::~Job() {
  if (std::uncaught_exceptions() > exceptions_) CloseAfter("threw an exception");
  Close();
}

const std::string& Job::address() const { return channel_.context->connection->options().address; }

const std::string& Job::name() const { return channel_.context->connection->options().job; }

uint64_t Job::epoch() const { return channel_.context->connection->joined().epoch(); }

uint64_t Job::run() const { return channel_.context->connection->joined().run(); }

std::vector<int> Job::holders() const {
  const v1::Joined joined = channel_.context->connection->joined();
  std::vector<int> ranks;
  for (const v1::RankRange& range : joined.holders()) {
    const int last = std::min(range.last(), joined.world_size() - 1);
    for (int rank = std::max(range.first(), 0); rank <= last; ++rank) ranks.push_back(rank);
  }
  return ranks;
}

uint64_t Job::progress() const { return channel_.context->connection->joined().progress(); }

absl::Status Job::CheckFreshStart() {
  const v1::Joined joined = channel_.context->connection->joined();
  if (!joined.has_no_fresh_start()) return absl::OkStatus();
  const Error error = proto::Decode(joined.no_fresh_start());
  // So that the job is finished again when these leave, and its spares are told.
  if (error.kind == ErrorKind::kFinished) MarkFinished();
  return ToStatus(error);
}

void Job::MarkFinished() { channel_.context->connection->MarkFinished(); }

bool Job::ending() const { return channel_.context->connection->ending(); }

void Job::RequestLeave() { channel_.context->connection->RequestLeave(); }

bool Job::leave_requested() const { return channel_.context->connection->leave_requested(); }

int Job::newcomers() const { return channel_.context->connection->newcomers(); }

bool Job::drained() const { return channel_.context->connection->drained(); }

const std::shared_ptr<Reporter>& Job::reporter() const {
  return channel_.context->connection->reporter();
}

int Job::threads() const { return channel_.context->Threads(); }

absl::StatusOr<Endpoint> Job::FindEndpoint(const std::string& preferred) const {
  return channel_.context->connection->FindEndpoint(preferred);
}

std::string Job::local_address() const { return FindEndpoint().value_or(Endpoint()).ip; }

absl::StatusOr<Group> Job::OpenGroup(std::string_view name, std::vector<int> ranks) {
  const auto refuse = [&](const std::string& problem) {
    return ToStatus(
        {ErrorKind::kArgument, "cannot open group " + Quote(name) + ": " + problem, {rank()}});
  };
  std::sort(ranks.begin(), ranks.end());
  if (auto problem = CheckGroup(name, ranks, rank(), world_size())) return refuse(*problem);

  worker::Context& context = *channel_.context;
  const uint64_t current = epoch();
  const auto place = std::lower_bound(ranks.begin(), ranks.end(), rank()) - ranks.begin();
  const worker::Channel channel{channel_.context, static_cast<int>(place),
                                static_cast<int>(ranks.size()), std::string(name), current};
  const std::lock_guard lock(context.groups_mutex);
  std::erase_if(context.groups, [&](const auto& entry) { return entry.second.first != current; });
  if (const auto open = context.groups.find(channel.group); open == context.groups.end()) {
    v1::Contribution contribution;
    contribution.mutable_open_group()->mutable_ranks()->Assign(ranks.begin(), ranks.end());
    if (auto result = worker::RunRound(channel, std::move(contribution)); !result.ok()) {
      return result.status();
    }
    context.groups[channel.group] = {current, ranks};
  } else if (open->second.second != ranks) {
    return refuse("it is already open, with " + FormatRanks(open->second.second));
  }
  return Group(channel);
}

absl::Status Job::SetKey(std::string_view key, std::string_view value) {
  if (auto problem = CheckKey(key, value)) {
    return ToStatus({ErrorKind::kArgument, *problem, {rank()}});
  }
  channel_.context->AwaitQueued();
  return channel_.context->connection->RequestKey(std::string(key), std::string(value)).status();
}

absl::StatusOr<std::string> Job::GetKey(std::string_view key, std::chrono::milliseconds timeout) {
  if (auto problem = CheckKey(key, "")) return ToStatus({ErrorKind::kArgument, *problem, {rank()}});
  channel_.context->AwaitQueued();
  return channel_.context->connection->RequestKey(std::string(key), std::nullopt, timeout);
}

absl::Status Job::Rejoin(std::optional<uint64_t> progress) {
  client::Connection& connection = *channel_.context->connection;
  channel_.context->StopQueued("it rejoined while a step was queued");
  channel_.context->AwaitQueued();
  const absl::Status status = connection.Rejoin(progress);
  if (connection.options().max_workers > 0) {
    const v1::Joined joined = connection.joined();
    channel_.rank = joined.rank();
    channel_.world_size = joined.world_size();
  }
  return status;
}

void Job::CloseAfter(std::string_view reason, std::optional<ErrorKind> kind, FailureSource source) {
  if (!channel_.context) return;
  v1::Contribution abort;
  proto::SetFailure(abort, kind.value_or(ErrorKind::kArgument), std::string(reason), source);
  if (!kind) abort.mutable_failure()->clear_kind();
  channel_.context->connection->Close(abort.failure());
  channel_.context->relay->Stop({}, "it failed while a step was queued");
  Close();
}

void Job::Close() {
  if (!channel_.context) return;  // It was moved from.
  channel_.context->StopQueued("it closed the job while a step was queued");
  channel_.context->connection->Close();
  channel_.context->kept.store(nullptr);
}

}  // namespace gradcoord
