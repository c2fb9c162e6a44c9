#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "errors.h"
#include "gradcoord/core/arguments.h"
#include "rounds/roster.h"

namespace gradcoord::server {

// How many workers a job has. One of fixed size has exactly `max`, which choose their own ranks.
struct JobSize {
  explicit JobSize(const v1::Join& join)
      : JobSize(join.world_size(), join.min_workers(), join.max_workers(), join.multiple_of()) {}
  explicit JobSize(const v1::JobRecord& record)
      : JobSize(record.members_size(), record.min_workers(), record.max_workers(),
                record.multiple_of()) {}
  JobSize(int world_size, int min_workers, int max_workers, int multiple_of)
      : elastic(min_workers != 0 || max_workers != 0),
        min(elastic ? min_workers : world_size),
        max(elastic ? max_workers : world_size),
        multiple(elastic && multiple_of != 0 ? multiple_of : 1) {}

  // These need a size that has passed Check.
  int Fit(int workers) const { return std::min(workers, max) / multiple * multiple; }
  int smallest() const { return Fit(min + multiple - 1); }  // Of any epoch.
  int largest() const { return Fit(max); }

  std::string ToString() const {
    if (!elastic) return "world_size=" + std::to_string(max);
    return "min_workers=" + std::to_string(min) + ", max_workers=" + std::to_string(max) +
           MultipleInWords();
  }

  std::string MultipleInWords() const {
    return multiple == 1 ? "" : ", multiple_of=" + std::to_string(multiple);
  }

  // Why no job can have this size and name, with a worker that claims `rank`; or nothing.
  std::optional<Error> Check(const std::string& job, int rank) const {
    return AsError(elastic ? CheckPool(job, min, max, multiple) : CheckMember(job, rank, max));
  }

  bool operator==(const JobSize&) const = default;

  bool elastic;
  int min;
  int max;
  int multiple;
};

// One process of a job. Workers owns it.
//
//   kWaiting -> kMember   an epoch forms
//   kMember  -> kWaiting  it rejoins, and so from kStray
//   kMember  -> kLeaving  it leaves, and stays so until it is removed
struct Worker {
  enum class State {
    kWaiting,  // For the next epoch.
    kMember,
    kLeaving,  // It lingers until its peers have their results, and its departure is stored.
    kStray,  // A member of an epoch that this coordinator has no record of. It may hold the state.
  };

  uint64_t incarnation = 0;
  Process process;
  std::string machine;
  uint64_t arrival = 0;
  std::optional<Time> born;  // See Join.age_us.
  State state = State::kWaiting;
  // In the last epoch. A member keeps it while it waits for the next, so it marks a survivor.
  std::optional<int> rank;
  bool drained = false;  // As the record has it, or its host.

  v1::Join join;  // Its last. Empty from a takeover until it reconnects.
  std::optional<StreamId> stream;

  // For Liveness.
  Time heard{};  // Its last message, or the closing of its stream.
  // When it came on a new stream, until it shows that it has read a reply there.
  std::optional<Time> reconnected_at;
  bool searching = false;  // It had hung up on that stream unanswered, to try another address.

  // For Leavers. Of a member: the last receipt asked for on this stream, and the last that came.
  std::optional<uint64_t> receipt_asked;
  uint64_t receipt = 0;
  bool caught_up = false;  // The call that it repeats on a new stream has arrived.

  // Of one that is leaving.
  bool finished = false;
  Time leaving_since{};
  uint64_t receipt_needed = 0;
  uint64_t version_needed = 0;  // Of the record; 0 until it is marked there.
};

// A rank in a job of fixed size, and an incarnation in an elastic one.
using WorkerId = uint64_t;
using WorkerMap = std::map<WorkerId, Worker>;

}  // namespace gradcoord::server
