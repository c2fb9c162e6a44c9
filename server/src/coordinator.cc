#include "gradcoord/server/coordinator.h"

#include <map>
#include <optional>
#include <utility>

#include "budget.h"
#include "gradcoord/core/arguments.h"
#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "gradcoord/core/version.h"
#include "job.h"
#include "streams.h"

namespace gradcoord::server {
namespace {

using std::to_string;

constexpr uint64_t kMaxEpoch = uint64_t{1} << 53;
constexpr size_t kStatusBytes = limits::kReplyBytes / 4;

std::optional<std::string> CheckJoin(const v1::Join& join) {
  if (auto problem = CheckMember(join.job(), join.rank(), join.world_size())) return problem;
  if (auto problem = CheckName("the host name", join.host(), limits::kNameBytes)) return problem;
  if (join.machine().size() > limits::kNameBytes) return "the machine's name is too long";
  if (join.incarnation() == 0) return "the incarnation is 0";
  if (join.epoch() > kMaxEpoch) return "the epoch is above 2^53";
  return std::nullopt;
}

}  // namespace

// Routes each stream to its job, and keeps the number of jobs and ranks within the limits.
class Coordinator::Impl {
 public:
  explicit Impl(const Config& config) : config_(config), budget_(config.max_bytes, "--max-bytes") {}

  void OnOpen(StreamId stream, Time now) {
    streams_.Open(stream, now);
    if (streams_.unbound().size() > config_.max_ranks) {
      Dismiss(stream, {ErrorKind::kUnavailable, "too many streams are waiting to join"}, now);
    }
  }

  void OnMessage(StreamId stream, const v1::WorkerMessage& message, Time now) {
    const Streams::Binding* bound = streams_.Find(stream);
    if (bound == nullptr && !streams_.unbound().contains(stream)) return;
    if (message.has_join()) {
      if (auto error = Join(stream, bound, message.join(), now)) {
        if (error->kind == ErrorKind::kJoin) streams_.Warn(*error);
        Dismiss(stream, *error, now);
      }
    } else if (message.body_case() == v1::WorkerMessage::BODY_NOT_SET) {
      Dismiss(stream, {ErrorKind::kArgument, "a message is empty, or newer than this coordinator"},
              now);
    } else if (bound == nullptr) {
      Dismiss(stream, {ErrorKind::kArgument, "a stream must begin with Join"}, now);
    } else {
      Job& job = *bound->job;
      job.OnMessage(bound->rank, message, now);
      if (job.empty()) Remove(jobs_.find(job.name()));
    }
  }

  void Dismiss(StreamId stream, const Error& error, Time now) {
    if (Drop(stream, now)) streams_.Dismiss(stream, error);
  }

  // Returns whether the stream was open.
  bool Drop(StreamId stream, Time now) {
    const Streams::Binding* bound = streams_.Find(stream);
    if (bound != nullptr) bound->job->OnStreamGone(bound->rank, now);
    const bool open = bound != nullptr || streams_.unbound().contains(stream);
    streams_.Forget(stream);
    return open;
  }

  void OnTick(Time now) {
    std::vector<StreamId> idle;
    for (const auto& [stream, opened] : streams_.unbound()) {
      if (now - opened >= config_.silence_timeout) idle.push_back(stream);
    }
    for (const StreamId stream : idle) {
      Dismiss(stream, {ErrorKind::kUnavailable, "the stream sent no Join in time"}, now);
    }
    for (auto next = jobs_.begin(); next != jobs_.end();) {
      const auto job = next++;
      job->second->Tick(now);
      if (job->second->empty()) Remove(job);
    }
  }

  v1::StatusReply Status(const v1::StatusRequest& request, Time now) const {
    v1::StatusReply reply;
    reply.set_version(Version());
    size_t room = kStatusBytes;
    for (const auto& [name, job] : jobs_) {
      if (request.job().empty() || request.job() == name) job->Report(now, room, *reply.add_jobs());
    }
    return reply;
  }

  Output& output() { return streams_.output(); }
  size_t bytes_held() const { return budget_.used(); }

 private:
  using Jobs = std::map<std::string, std::unique_ptr<Job>>;

  std::optional<Error> Join(StreamId stream, const Streams::Binding* bound, const v1::Join& join,
                            Time now) {
    if (auto problem = CheckJoin(join)) return Error{ErrorKind::kJoin, "cannot join: " + *problem};
    if (bound != nullptr && (bound->job->name() != join.job() || bound->rank != join.rank())) {
      return Error{ErrorKind::kJoin, "cannot join: a stream speaks for one rank of one job"};
    }
    auto found = jobs_.find(join.job());
    if (found == jobs_.end()) {
      if (join.resume()) return NotAMember(join);
      if (auto limit = LimitAgainst(join.world_size())) {
        return Error{ErrorKind::kJoin,
                     "job " + Quote(join.job()) + " cannot start: the coordinator's limit is " +
                         *limit + ". Raise it, or wait for another job to end.",
                     {join.rank()}};
      }
      ranks_ += join.world_size();
      auto job = std::make_unique<Job>(join.job(), join.world_size(), config_, streams_, budget_);
      found = jobs_.emplace(join.job(), std::move(job)).first;
    }
    return found->second->Join(stream, join, now);
  }

  std::optional<std::string> LimitAgainst(int world_size) const {
    if (jobs_.size() >= config_.max_jobs) {
      return FormatCount(static_cast<int64_t>(config_.max_jobs), "job") + " (--max-jobs)";
    }
    if (ranks_ + world_size <= config_.max_ranks) return std::nullopt;
    return to_string(config_.max_ranks) + " ranks (--max-ranks), and " + to_string(ranks_) +
           " are taken";
  }

  void Remove(Jobs::iterator job) {
    streams_.Info("job " + Quote(job->first) + " ended");
    ranks_ -= job->second->world_size();
    jobs_.erase(job);
  }

  Config config_;
  Budget budget_;
  Streams streams_;
  Jobs jobs_;
  size_t ranks_ = 0;  // The jobs' world sizes, in all.
};

Coordinator::Coordinator(const Config& config) : impl_(std::make_unique<Impl>(config)) {}
Coordinator::~Coordinator() = default;

void Coordinator::OnOpen(StreamId stream, Time now) { impl_->OnOpen(stream, now); }

void Coordinator::OnMessage(StreamId stream, const v1::WorkerMessage& message, Time now) {
  impl_->OnMessage(stream, message, now);
}

void Coordinator::OnUnparsable(StreamId stream, Time now) {
  impl_->Dismiss(stream, {ErrorKind::kArgument, "a message is not a valid WorkerMessage"}, now);
}

void Coordinator::OnClose(StreamId stream, Time now) { impl_->Drop(stream, now); }

void Coordinator::OnTick(Time now) { impl_->OnTick(now); }

Output& Coordinator::output() { return impl_->output(); }

v1::StatusReply Coordinator::Status(const v1::StatusRequest& request, Time now) const {
  return impl_->Status(request, now);
}

size_t Coordinator::bytes_held() const { return impl_->bytes_held(); }

}  // namespace gradcoord::server
