#include "gradcoord/client/connection.h"

#include <algorithm>
#include <random>
#include <utility>

#include "../grpc/transport.h"
#include "absl/cleanup/cleanup.h"
#include "gradcoord/client/job_name.h"
#include "gradcoord/client/status.h"
#include "gradcoord/proto/grpc_fork.h"
#include "gradcoord/proto/hosts.h"
#include "this_process.h"

namespace gradcoord::client {
namespace {

// The longest wait for I/O before the session's timers are looked at.
constexpr Time kPumpInterval = std::chrono::milliseconds(25);
// How often the stream is looked at between calls, and so how late an alarm can be.
constexpr Time kIdleInterval = std::chrono::milliseconds(50);

// Longer than any run, and short enough to add to a clock.
Time Bounded(std::chrono::milliseconds timeout) {
  return std::clamp<std::chrono::milliseconds>(timeout, {}, std::chrono::hours(24 * 365 * 100));
}

// A hash of the name of the elastic job that this process was last a member or a spare of.
std::atomic<size_t> last_pool = 0;

// With a fresh incarnation.
v1::Join MakeIdentity(const JobOptions& options) {
  std::random_device random;
  v1::Join join = proto::DescribeProcess();
  join.set_job(options.job);
  if (options.max_workers == 0) {
    join.set_rank(options.rank);
    join.set_world_size(options.world_size);
  }
  join.set_min_workers(options.min_workers);
  join.set_max_workers(options.max_workers);
  if (options.max_workers != 0) join.set_multiple_of(options.multiple_of);
  join.set_without_checkpoint(!options.resumable);
  if (options.name_recurs) {
    // A process that has had its part in one run is asking for the next.
    const bool again = last_pool == std::hash<std::string>()(options.job);
    join.set_age_us(again ? 0 : ProcessAge().count());
  }
  join.set_incarnation(std::uniform_int_distribution<uint64_t>(1)(random));
  return join;
}

// An exception here would leave a call half done, so it ends the process instead.
template <typename Callback, typename News>
void Notify(const Callback& callback, std::vector<News>& all) noexcept {
  for (const News& news : std::exchange(all, {})) {
    if (callback) callback(news);
  }
}

}  // namespace

absl::StatusOr<std::shared_ptr<Connection>> Connection::Open(JobOptions options) {
  std::vector<Address> addresses;
  if (auto problem = ParseAddresses(options.address, addresses)) {
    return ToStatus({ErrorKind::kJoin, "cannot join: " + *problem});
  }
  if (options.job.empty()) {
    options.name_recurs = options.name_recurs || Variable("GRADCOORD_JOB").empty();
    options.job = JobName(options);
  }
  const absl::StatusOr<Secrets> secrets = CheckToJoin(options);
  if (!secrets.ok()) return secrets.status();
  if (auto problem = proto::CheckGrpcAfterFork()) {
    return ToStatus({ErrorKind::kUnavailable, "cannot join: " + *problem});
  }
  std::string listed;
  for (const Address& address : addresses) {
    listed += (listed.empty() ? "" : ",") + address.ToString();
  }
  // In a forked child no destructor may run, because the threads and sockets are the parent's.
  const auto destroy = [](Connection* own) {
    if (getpid() == own->pid_) delete own;
  };
  std::shared_ptr<Connection> connection(new Connection(std::move(options), listed, *secrets),
                                         destroy);
  absl::Status status = connection->Rejoin();
  const JobOptions& own = connection->options();
  if (own.max_workers != 0 &&
      (status.ok() || ErrorOf(status).value_or(Error()).kind == ErrorKind::kFinished)) {
    last_pool = std::hash<std::string>()(own.job);
  }
  if (!status.ok()) return status;
  return connection;
}

Connection::Connection(JobOptions options, std::string addresses, Secrets secrets)
    : options_(std::move(options)),
      session_(MakeIdentity(options_), std::move(addresses), Bounded(options_.timeout),
               options_.host_rank, options_.patient, reporter_.get()),
      transport_(std::make_unique<Transport>(options_, std::move(secrets))),
      background_([this] { KeepAlive(); }) {}

Connection::~Connection() { Close(); }

absl::StatusOr<Endpoint> Connection::FindEndpoint(const std::string& preferred) const {
  auto [joined, ip] = Read([this](const Session& session) {
    return std::pair(session.joined(), transport_ ? transport_->coordinator_ip() : "");
  });
  v1::Hosts& hosts = *joined.mutable_hosts();
  // With no hosts to go by, the ranks' names and the route to the coordinator must do.
  if (hosts.hosts().empty() && joined.ranks_on_host() == joined.world_size() &&
      IsLoopback(SourceOfRoute(ip))) {
    hosts.add_hosts();
  }
  proto::EndpointChoice choice =
      proto::ChooseEndpoint(hosts, ip, preferred.empty() ? proto::UsersInterface() : preferred);
  // Two hosts with no route between them both see it. In a pool only the newcomer gives up, since
  // the other may hold the state.
  if (choice.problem && !(options_.max_workers > 0 && was_reachable_)) {
    return ToStatus({ErrorKind::kUnavailable, *choice.problem, {joined.rank()}});
  }
  was_reachable_ = true;
  return std::move(choice.endpoint);
}

absl::StatusOr<v1::Result> Connection::Round(v1::Contribution contribution,
                                             ShardSumSource shard_sums) {
  Answer answer = Call(
      [&](Time now) { session_.Contribute(std::move(contribution), std::move(shard_sums), now); });
  if (!answer.ok()) return answer.status();
  return std::move(*answer->mutable_result());
}

absl::StatusOr<std::string> Connection::RequestKey(std::string key,
                                                   std::optional<std::string> value,
                                                   std::chrono::milliseconds timeout) {
  Answer answer = Call([&](Time now) {
    session_.RequestKey(std::move(key), std::move(value), Bounded(timeout), now);
  });
  if (!answer.ok()) return answer.status();
  return std::move(*answer->mutable_key_value()->mutable_value());
}

absl::Status Connection::Rejoin(std::optional<uint64_t> progress) {
  return Call([&](Time now) { session_.Join(now, progress); }).status();
}

void Connection::Close(std::optional<v1::Failure> failure) {
  if (!CheckThread().ok()) return;
  Lock lock(mutex_);
  session_.Leave(clock_.Now(), std::move(failure));
  PumpUntil(lock, [&] { return session_.closed(); });
  std::thread background = std::move(background_);
  // gRPC shuts down with its last user, and only then can a forked child start it again.
  std::unique_ptr<Transport> transport = pumping_ ? nullptr : std::move(transport_);
  lock.unlock();
  idle_.notify_all();
  if (background.joinable()) background.join();
}

// Has `start` begin a call of the session's, and waits for the answer.
Answer Connection::Call(absl::FunctionRef<void(Time now)> start) {
  if (absl::Status status = CheckThread(); !status.ok()) return status;
  Lock lock(mutex_);
  if (absl::Status status = TakeTurn(lock); !status.ok()) return status;
  const absl::Cleanup end_turn = [this] {
    caller_ = std::thread::id();
    turn_ended_.notify_all();
  };
  Time asked_at = clock_.Now();
  start(asked_at);
  std::optional<Answer> answer;
  PumpUntil(lock, [&] {
    if (options_.interrupted && clock_.Now() - asked_at >= kPumpInterval) {
      --callers_;  // Heartbeats go on meanwhile, however long the hook takes.
      if (Interrupted(lock)) session_.Interrupt();
      ++callers_;
      Flush();
      asked_at = clock_.Now();
    }
    return (answer = session_.TakeAnswer()).has_value();
  });
  return *std::move(answer);
}

// Whether this thread may make a call.
absl::Status Connection::CheckThread() const {
  if (getpid() != pid_) {
    return ToStatus(
        {ErrorKind::kUnavailable,
         "a job cannot be used in a forked child; connect in the process that calls it"});
  }
  if (callback_thread_ != std::this_thread::get_id()) return absl::OkStatus();
  return ToStatus({ErrorKind::kArgument, "on_failure and on_warning must not call the job"});
}

// Waits until no other call is in progress.
absl::Status Connection::TakeTurn(Lock& lock) {
  if (caller_ == std::this_thread::get_id()) {
    return ToStatus({ErrorKind::kArgument,
                     "a call on this job is in progress on this thread; a signal handler may only "
                     "close the job"});
  }
  while (!turn_ended_.wait_for(lock, kPumpInterval, [&] { return caller_ == std::thread::id(); })) {
    if (options_.interrupted && Interrupted(lock)) {
      return ToStatus({ErrorKind::kUnavailable, "a call was interrupted before its turn came"});
    }
  }
  caller_ = std::this_thread::get_id();
  return absl::OkStatus();
}

bool Connection::Interrupted(Lock& lock) const noexcept {
  lock.unlock();
  const bool interrupted = options_.interrupted();
  lock.lock();
  return interrupted;
}

void Connection::PumpUntil(Lock& lock, absl::FunctionRef<bool()> done) {
  Flush();
  ++callers_;
  while (!done()) {
    if (pumping_) {
      pumped_.wait(lock);
    } else {
      Pump(lock, kPumpInterval);
    }
  }
  --callers_;
}

// Handles at most one event, and returns whether there was one.
bool Connection::Pump(Lock& lock, Time timeout) {
  pumping_ = true;
  lock.unlock();
  const bool event = transport_->Wait(timeout);
  lock.lock();
  pumping_ = false;
  const Time now = clock_.Now();
  if (event) transport_->Dispatch(session_, now);
  session_.OnTick(now);
  Flush();
  pumped_.notify_all();
  return event;
}

// Callbacks run under the lock, so none comes late, after the call that reported its failure.
void Connection::Flush() {
  Session::Output& output = session_.output();
  for (const auto& action : output.actions) transport_->Perform(action, session_.target());
  output.actions.clear();
  for (const bool overdue : std::exchange(output.looks, {})) options_.on_look(*reporter_, overdue);
  if (output.failures.empty() && output.warnings.empty() && output.waits.empty()) return;
  callback_thread_ = std::this_thread::get_id();
  Notify(options_.on_failure, output.failures);
  Notify(options_.on_warning, output.warnings);
  Notify(options_.on_waiting, output.waits);
  callback_thread_ = std::thread::id();
}

void Connection::KeepAlive() {
  Lock lock(mutex_);
  while (!session_.closed()) {
    const bool hurry = session_.reconnecting();
    const bool free = callers_ == 0 && !pumping_;
    if (free && (Pump(lock, hurry ? kPumpInterval : Time::zero()) || hurry)) continue;
    idle_.wait_for(lock, kIdleInterval, [&] { return session_.closed(); });
  }
}

}  // namespace gradcoord::client
