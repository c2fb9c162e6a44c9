#include "gradcoord/client/connection.h"

#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "gradcoord/client/status.h"
#include "gradcoord/core/text.h"
#include "gradcoord/proto/grpc_fork.h"
#include "gradcoord/proto/hosts.h"
#include "identity.h"
#include "transport.h"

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

}  // namespace

class Connection::Impl {
 public:
  Impl(JobOptions options, std::string addresses)
      : options_(std::move(options)),
        session_(MakeIdentity(options_), std::move(addresses), Bounded(options_.timeout),
                 options_.host_rank, options_.patient),
        transport_(MakeGrpcTransport(options_)),
        background_([this] { KeepAlive(); }) {}

  ~Impl() { Close(); }

  const JobOptions& options() const { return options_; }
  std::atomic<bool>& leave_requested() { return leave_requested_; }
  bool forked() const { return getpid() != pid_; }

  // Returns a copy of what `read` gives of the session.
  template <typename Reader>
  auto Read(const Reader& read) {
    // A callback holds the lock already, and in a child its holder may be gone.
    if (Refusal()) return std::invoke(read, session_);
    const std::lock_guard lock(mutex_);
    return std::invoke(read, session_);
  }

  absl::StatusOr<Endpoint> FindEndpoint(const std::string& preferred) {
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

  // Runs `start(session, now)`, and waits for the answer.
  template <typename Start>
  absl::StatusOr<Answer> Call(const Start& start) {
    if (auto refusal = Refusal()) return ToStatus(*refusal);
    std::unique_lock lock(mutex_);
    if (auto refusal = TakeTurn(lock)) return ToStatus(*refusal);
    const absl::Cleanup end_turn = [this] {
      caller_ = std::thread::id();
      turn_ended_.notify_all();
    };
    Time asked_at = clock_.Now();
    if (leave_requested_) session_.RequestLeave();
    start(session_, asked_at);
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
    if (answer->error) return ToStatus(*answer->error);
    return *std::move(answer);
  }

  void Close() {
    if (Refusal()) return;
    std::unique_lock lock(mutex_);
    if (leave_requested_) session_.RequestLeave();
    session_.Leave(clock_.Now());
    PumpUntil(lock, [&] { return session_.closed(); });
    std::thread background = std::move(background_);
    // gRPC shuts down with its last user, and only then can a forked child start it again.
    std::unique_ptr<Transport> transport = pumping_ ? nullptr : std::move(transport_);
    lock.unlock();
    idle_.notify_all();
    if (background.joinable()) background.join();
  }

 private:
  using Lock = std::unique_lock<std::mutex>;

  // Why this thread may not make a call.
  std::optional<Error> Refusal() const {
    if (forked()) {
      return Error{ErrorKind::kUnavailable,
                   "a job cannot be used in a forked child; connect in the process that calls it"};
    }
    if (callback_thread_ == std::this_thread::get_id()) {
      return Error{ErrorKind::kArgument, "on_failure and on_warning must not call the job"};
    }
    return std::nullopt;
  }

  // Waits until no other call is in progress.
  std::optional<Error> TakeTurn(Lock& lock) {
    if (caller_ == std::this_thread::get_id()) {
      return Error{ErrorKind::kArgument,
                   "a call on this job is in progress on this thread; a signal handler may only "
                   "close the job"};
    }
    while (
        !turn_ended_.wait_for(lock, kPumpInterval, [&] { return caller_ == std::thread::id(); })) {
      if (options_.interrupted && Interrupted(lock)) {
        return Error{ErrorKind::kUnavailable, "a call was interrupted before its turn came"};
      }
    }
    caller_ = std::this_thread::get_id();
    return std::nullopt;
  }

  bool Interrupted(Lock& lock) const noexcept {
    lock.unlock();
    const bool interrupted = options_.interrupted();
    lock.lock();
    return interrupted;
  }

  template <typename Done>
  void PumpUntil(Lock& lock, const Done& done) {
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
  bool Pump(Lock& lock, Time timeout) {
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
  void Flush() {
    Session::Output& output = session_.output();
    for (const Session::Action& action : output.actions) {
      transport_->Perform(action, session_.target());
    }
    output.actions.clear();
    if (output.failures.empty() && output.warnings.empty() && output.waits.empty()) return;
    callback_thread_ = std::this_thread::get_id();
    for (const Error& error : std::exchange(output.failures, {})) {
      Notify(options_.on_failure, error);
    }
    for (const StallWarning& warning : std::exchange(output.warnings, {})) {
      Notify(options_.on_warning, warning);
    }
    for (const std::string& wait : std::exchange(output.waits, {})) {
      Notify(options_.on_waiting, wait);
    }
    callback_thread_ = std::thread::id();
  }

  // An exception here would leave a call half done, so it ends the process instead.
  template <typename Callback, typename Argument>
  static void Notify(const Callback& callback, const Argument& argument) noexcept {
    if (callback) callback(argument);
  }

  void KeepAlive() {
    Lock lock(mutex_);
    while (!session_.closed()) {
      const bool hurry = session_.reconnecting();
      const bool free = callers_ == 0 && !pumping_;
      if (free && (Pump(lock, hurry ? kPumpInterval : Time::zero()) || hurry)) continue;
      idle_.wait_for(lock, kIdleInterval, [&] { return session_.closed(); });
    }
  }

  const JobOptions options_;
  const pid_t pid_ = getpid();
  std::atomic<std::thread::id> callback_thread_;
  std::atomic<bool> leave_requested_ = false;
  std::atomic<bool> was_reachable_ = false;

  std::mutex mutex_;        // Guards all below.
  std::thread::id caller_;  // Whose turn it is.
  std::condition_variable turn_ended_;
  std::condition_variable pumped_;
  std::condition_variable idle_;
  RunningClock clock_;
  Session session_;
  std::unique_ptr<Transport> transport_;
  bool pumping_ = false;  // A thread is in Transport::Wait.
  int callers_ = 0;
  std::thread background_;
};

absl::StatusOr<std::unique_ptr<Connection>> Connection::Open(JobOptions options) {
  std::vector<Address> addresses;
  std::optional<std::string> problem = ParseAddresses(options.address, addresses);
  if (problem) return ToStatus({ErrorKind::kJoin, "cannot join: " + *problem});
  if (absl::Status status = CheckOptions(options); !status.ok()) return status;
  if ((problem = proto::CheckGrpcAfterFork())) {
    return ToStatus({ErrorKind::kUnavailable, "cannot join: " + *problem});
  }

  std::string listed;
  for (const Address& address : addresses) {
    listed += (listed.empty() ? "" : ",") + address.ToString();
  }
  std::unique_ptr<Connection> connection(
      new Connection(std::make_unique<Impl>(std::move(options), std::move(listed))));
  if (absl::Status status = connection->Rejoin(); !status.ok()) return status;
  return connection;
}

Connection::Connection(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

Connection::~Connection() {
  // The threads and sockets are the parent's.
  if (impl_->forked()) static_cast<void>(impl_.release());
}

const JobOptions& Connection::options() const { return impl_->options(); }

v1::Joined Connection::joined() const { return impl_->Read(&Session::joined); }

absl::StatusOr<Endpoint> Connection::FindEndpoint(const std::string& preferred) const {
  return impl_->FindEndpoint(preferred);
}

bool Connection::ending() const { return impl_->Read(&Session::ending); }

int Connection::newcomers() const { return impl_->Read(&Session::newcomers); }

bool Connection::leave_requested() const { return impl_->leave_requested(); }

void Connection::RequestLeave() { impl_->leave_requested() = true; }

absl::StatusOr<v1::Result> Connection::Round(v1::Contribution contribution,
                                             ShardSumSource shard_sums) {
  absl::StatusOr<Answer> answer = impl_->Call([&](Session& session, Time now) {
    session.Contribute(std::move(contribution), std::move(shard_sums), now);
  });
  if (!answer.ok()) return answer.status();
  return std::move(answer->result);
}

absl::Status Connection::SetKey(std::string key, std::string value) {
  const auto start = [&](Session& session, Time now) {
    session.SetKey(std::move(key), std::move(value), now);
  };
  return impl_->Call(start).status();
}

absl::StatusOr<std::string> Connection::GetKey(std::string key, std::chrono::milliseconds timeout) {
  absl::StatusOr<Answer> answer = impl_->Call(
      [&](Session& session, Time now) { session.GetKey(std::move(key), Bounded(timeout), now); });
  if (!answer.ok()) return answer.status();
  return std::move(answer->value);
}

absl::Status Connection::Rejoin() { return Rejoin(std::nullopt); }

absl::Status Connection::Rejoin(std::optional<uint64_t> progress) {
  return impl_->Call([&](Session& session, Time now) { session.Join(now, progress); }).status();
}

void Connection::Close() { impl_->Close(); }

}  // namespace gradcoord::client
