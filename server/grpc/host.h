#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "gradcoord/server/coordinator.h"
#include "gradcoord/server/observer.h"
#include "gradcoord/server/server.h"
#include "gradcoord/server/store_threads.h"

namespace gradcoord::server {

// Keeps a Coordinator for each term that this server leads, and joins it to the store, the log and
// the observer. A standby has one too, which only times idle streams. It knows nothing of gRPC. The
// server owns it. Every method needs the server's lock. The clock starts at zero.
class Host {
 public:
  // The first two outlive it, and `options.advertise` is resolved. `wake` asks, from any thread,
  // for a call of Refresh.
  Host(const Config& config, const ServerOptions& options, std::function<void()> wake);

  // For every event but a message. Refresh may replace it.
  Coordinator& coordinator() { return *coordinator_; }

  void OnMessage(StreamId stream, const v1::WorkerMessage& message, Time now);

  // Acts on all of the coordinator's output but its sends.
  void Drain();

  // Catches up with the store. If a term has begun or ended, returns a Goodbye for every stream.
  Message Refresh(Time now);

  // Gives up the lease. Rounds go on until a successor is seen, or for `patience` at most.
  void HandOver(Time patience, Time now);

  // Counts and logs a call that was turned away before the coordinator saw it.
  void OnRefused(const std::string& peer, const absl::Status& reason, Time now);

  v1::StatusReply Status(const v1::StatusRequest& request, Time now,
                         const JobFilter& may_see = {}) const;

  v1::DrainReply DrainWorkers(const v1::DrainRequest& request, Time now);

  bool leading() const { return leading_; }

  // Set once its first role is known; an error if it never can lead.
  const std::optional<absl::Status>& started() const { return started_; }

  const std::optional<Error>& last_error() const { return last_error_; }

 private:
  Message MakeGoodbye() const;
  void Lead();
  void TakeJobs(const StoreThreads::Report& report, Time now);
  void TellOfDamage(const std::string& job);
  std::string Leading() const;
  void Follow(const StoreThreads::Report& report);
  void SetLease(bool held, Time now, const std::string& why = "");
  void Fail(const absl::Status& status);
  void TellRole();
  void Say(bool warning, const std::string& text) const;

  const Config& config_;
  const ServerOptions& options_;
  std::unique_ptr<Coordinator> coordinator_ = std::make_unique<Coordinator>(config_);

  bool leading_ = options_.store == nullptr;
  bool has_lease_ = true;
  bool failed_ = false;
  v1::Leadership leadership_;  // While it leads, its own.
  std::string leader_;         // Another's address.
  std::string store_error_;
  bool taking_over_ = false;
  int64_t jobs_taken_ = 0;
  std::map<std::string, std::string> damaged_;  // The problems of records, by their keys.
  std::optional<Time> handing_over_until_;
  std::optional<absl::Status> started_;
  std::optional<std::pair<Observer::Role, uint64_t>> told_role_;

  Time next_refusal_line_{};
  int64_t unlogged_refusals_ = 0;

  std::optional<Error> last_error_;

  std::unique_ptr<StoreThreads> store_threads_;
};

}  // namespace gradcoord::server
