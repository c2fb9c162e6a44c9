#pragma once

#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "gradcoord/client/options.h"
#include "gradcoord/client/session.h"
#include "gradcoord/core/network.h"

namespace gradcoord::client {

struct Secrets;
class Transport;

// A Session on a gRPC stream, with blocking calls. A Job shares it with its groups and layouts.
// Thread-safe: calls take turns. Each fails with a status that carries an Error.
//
// The calling thread does its own call's I/O, which saves two thread switches a round. Between
// calls a thread of the connection's sends heartbeats and listens for alarms.
class Connection {
 public:
  // Checks the options, and returns when the first epoch has formed. Dropping the last pointer
  // closes it. In a forked child that does nothing, and every call is refused.
  static absl::StatusOr<std::shared_ptr<Connection>> Open(JobOptions options);

  const JobOptions& options() const { return options_; }
  v1::Joined joined() const { return Read(&Session::joined); }
  bool ending() const { return Read(&Session::ending); }
  int newcomers() const { return Read(&Session::newcomers); }
  bool drained() const { return Read(&Session::drained); }
  const std::shared_ptr<Reporter>& reporter() const { return reporter_; }
  bool leave_requested() const { return session_.leave_requested(); }

  // See Job.
  absl::StatusOr<Endpoint> FindEndpoint(const std::string& preferred) const;

  // See Session.
  absl::StatusOr<v1::Result> Round(v1::Contribution contribution, ShardSumSource shard_sums = {});
  absl::StatusOr<std::string> RequestKey(std::string key, std::optional<std::string> value,
                                         std::chrono::milliseconds timeout = {});
  absl::Status Rejoin(std::optional<uint64_t> progress = std::nullopt);
  void RequestLeave() { session_.RequestLeave(); }  // Safe in a signal handler.
  void MarkFinished() { session_.MarkFinished(); }
  void Stamp(v1::Step& step) const { session_.Stamp(step); }
  void Close(std::optional<v1::Failure> failure = {});

 private:
  using Lock = std::unique_lock<std::mutex>;

  Connection(JobOptions options, std::string addresses, Secrets secrets);
  ~Connection();

  // Returns a copy of what `read` gives of the session.
  template <typename Reader>
  std::decay_t<std::invoke_result_t<Reader, const Session&>> Read(const Reader& read) const {
    // A callback holds the lock already, and in a child its holder may be gone.
    const Lock lock = CheckThread().ok() ? Lock(mutex_) : Lock();
    return std::invoke(read, session_);
  }

  Answer Call(absl::FunctionRef<void(Time now)> start);
  absl::Status CheckThread() const;
  absl::Status TakeTurn(Lock& lock);
  bool Interrupted(Lock& lock) const noexcept;
  void PumpUntil(Lock& lock, absl::FunctionRef<bool()> done);
  bool Pump(Lock& lock, Time timeout);
  void Flush();
  void KeepAlive();

  const JobOptions options_;
  const std::shared_ptr<Reporter> reporter_ =
      std::make_shared<Reporter>(options_.on_look != nullptr);
  const pid_t pid_ = getpid();
  std::atomic<std::thread::id> callback_thread_;
  mutable std::atomic<bool> was_reachable_ = false;

  mutable std::mutex mutex_;  // Guards all below.
  std::thread::id caller_;    // Whose turn it is.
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

}  // namespace gradcoord::client
