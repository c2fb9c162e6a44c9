#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "gradcoord/client/options.h"
#include "gradcoord/client/status.h"
#include "gradcoord/worker/group.h"

namespace gradcoord {

// One rank's membership of a job. It is also the group of all the job's ranks.
//
// Any thread may call it, but a rank is in one round at a time: further calls wait their turn.
// Destroying it closes it, and its groups and layouts then return errors.
class Job : public Group {
 public:
  Job(Job&&) = default;
  Job& operator=(Job&&) = delete;
  ~Job();

  uint64_t epoch() const;  // From 1.

  // This process's share of the cores, given the job's other ranks on the machine.
  // GRADCOORD_THREADS overrides it.
  int threads() const;

  // This machine's IP address on the route to the coordinator, for a tensor engine to listen on.
  std::string local_address() const;

  // Opens a group of the job's `ranks`, which has its own order of rounds. Each of them calls this
  // with the same list. It lasts until the epoch ends.
  absl::StatusOr<Group> OpenGroup(std::string_view name, std::vector<int> ranks);

  // The epoch's key-value store. A key is set once; setting the same value again is harmless.
  absl::Status SetKey(std::string_view key, std::string_view value);
  // Waits for the key to be set: Unavailable after `timeout`. If the job's next round fails
  // meanwhile, returns that error, and the round is still this rank's next call.
  absl::StatusOr<std::string> GetKey(std::string_view key, std::chrono::milliseconds timeout);

  // Ends the epoch and returns when all ranks have formed the next. The job goes on; groups,
  // layouts and keys are made again.
  absl::Status Rejoin();

  // Leaves the job. Ranks that then wait on this one get an OrderError.
  void Close();

 private:
  friend absl::StatusOr<Job> Connect(JobOptions options);
  explicit Job(const std::shared_ptr<worker::Context>& context);
};

// Returns when every rank has joined. JoinError if the coordinator refuses this rank, Unavailable
// after options.timeout.
absl::StatusOr<Job> Connect(JobOptions options);

}  // namespace gradcoord
