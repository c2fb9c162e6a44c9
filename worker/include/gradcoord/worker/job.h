#pragma once

#include <chrono>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "gradcoord/client/job_name.h"
#include "gradcoord/client/options.h"
#include "gradcoord/client/status.h"
#include "gradcoord/core/network.h"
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

  const std::string& address() const;  // As it was given, or that of a hosted coordinator.
  const std::string& name() const;     // See JobName.

  uint64_t epoch() const;  // From 1.

  // Tells this job from others that had its name. It is the same in every epoch.
  uint64_t run() const;

  // The ranks that came to this epoch with the newest committed state, ascending, and the
  // `progress` that they gave to Rejoin. If there are none, start from a checkpoint, or failing
  // that call CheckFreshStart. In an elastic job they are the first ranks, in the order that they
  // had before; with `multiple_of`, whole blocks of them go first, and a checkpoint may be newer.
  std::vector<int> holders() const;
  uint64_t progress() const;

  // Whether to train from the start, when there is no holder and no checkpoint. It makes no round,
  // and gives every rank the same answer. After an error, Close.
  //   JobFinished  The job has finished, and these are latecomers.
  //   JoinError    The coordinator lost the job's record, and none of its members has come back.
  absl::Status CheckFreshStart();

  // Whether members are to change. All learn it from the same round, a boundary, which did commit.
  // Finish that step, save what must be saved, and Rejoin or Close. Other rounds still work, but
  // another boundary fails with MembershipChanged.
  //
  // The boundaries are the job's own FinishStep rounds; until it has made one, its Clip rounds;
  // until then its Measure rounds; and until it has declared a layout, all its rounds.
  bool ending() const;

  // Has the epoch end at the next boundary, after which this process should Close, and has Close
  // tell spares that the work is not done. Safe in a signal handler.
  void RequestLeave();
  bool leave_requested() const;

  // Has Close finish an elastic job for everybody. Members that rejoin after it get JobFinished, as
  // spares do, and form no epoch without this process.
  void MarkFinished();

  // Workers that an elastic job would admit at its next boundary, as of the last heartbeat.
  int newcomers() const;

  // Whether `gradcoord drain` has asked for this worker. It is known no later than ending(). Save
  // what only this worker has, and Rejoin, which then waits as a spare's does; or Close.
  bool drained() const;

  // Tell the coordinator where the training thread is, so that it can name a rank that hangs or is
  // slow. Neither waits. SetStep gives the number of the step in progress, and counts on from it.
  void SetPhase(Phase phase) { reporter()->SetPhase(phase); }
  void SetStep(int64_t number) { reporter()->SetStep(number); }
  // Hold it around each call of the tensor engine that waits for other ranks.
  [[nodiscard]] EngineCall InEngine(std::string_view call) { return {*reporter(), call}; }
  const std::shared_ptr<Reporter>& reporter() const;

  // This process's share of the cores, given the job's other ranks on the machine.
  // GRADCOORD_THREADS overrides it.
  int threads() const;

  // Where a tensor engine should listen in this epoch: on loopback if all the ranks share one host,
  // and otherwise where the other hosts have a route to. It waits for no other rank.
  //
  // The user's choice wins, unless it is loopback and there are other hosts. That is `preferred`,
  // an interface's name or an address, or else the first interface of GLOO_SOCKET_IFNAME.
  //
  // Unavailable if no address leads to another host. In an elastic job a process that has once had
  // an answer gets its likeliest address instead, so that a newcomer cannot end it.
  absl::StatusOr<Endpoint> FindEndpoint(const std::string& preferred = "") const;
  // That endpoint's IP address. Empty if there is none.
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
  // layouts and keys are made again. In an elastic job, rank() and world_size() change, so no other
  // thread may use the job meanwhile. JobFinished if the others have finished without this process.
  //
  // Give `progress` if this process holds the job's state, or its shard, as of so many steps. One
  // that the epoch did not name as a holder, and that has not restored the state since, holds none.
  absl::Status Rejoin(std::optional<uint64_t> progress = std::nullopt);

  // Leaves the job. Ranks that then wait on this one get an OrderError, or in an elastic job
  // MembershipChanged. If the coordinator has a store, it lingers until they have its last result.
  void Close();

  // Closes because of a failure that ends this process, which becomes the job's recorded cause. To
  // the other ranks it is a death, unless they were told of it too. `reason` follows the rank's
  // name, as in "ran out of memory". `kind` is the failure's, if it is an error of gradcoord's.
  // Destroying the job while an exception unwinds does this too.
  void CloseAfter(std::string_view reason, std::optional<ErrorKind> kind = {},
                  FailureSource source = FailureSource::kOwn);

 private:
  friend absl::StatusOr<Job> Connect(JobOptions options, std::shared_ptr<void> kept);
  explicit Job(const std::shared_ptr<worker::Context>& context);

  int exceptions_ = std::uncaught_exceptions();
};

// Returns when every rank has joined. JoinError if the coordinator refuses this rank, Unavailable
// after options.timeout. The job holds `kept`, such as its own coordinator, until it is closed.
absl::StatusOr<Job> Connect(JobOptions options, std::shared_ptr<void> kept = nullptr);

}  // namespace gradcoord
