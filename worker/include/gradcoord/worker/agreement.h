#pragma once

#include <bitset>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "gradcoord/core/limits.h"
#include "gradcoord/worker/job.h"

// Rounds by which ranks come to one view, or find out that they differ, fail together, and settle
// who goes on. Every member makes each call.
//
// A refusal is an InvalidArgument status that carries no gradcoord::Error. It is a fault of the
// program or its files, not of one worker, so all ranks get it and none should rejoin.
namespace gradcoord {

absl::StatusOr<bool> AnyRank(Group& group, bool is_true, std::string_view tag);

// One round if every rank's `problem` is empty. Otherwise the lowest rank's is the refusal.
absl::Status RefuseTogether(Job& job, std::string_view tag, const std::string& problem);

// Once in an epoch. Rank 0 has been there longest, so a newcomer whose settings differ from its own
// is the one at fault in the ArgumentError.
absl::Status MatchRankZero(Job& job, const std::string& settings);

// The first index at which some member's number differs from member 0's, and that member.
absl::StatusOr<std::optional<std::pair<int, int>>> FirstDifference(Group& group,
                                                                   std::span<const double> numbers,
                                                                   std::string_view tag);

using RecordSet = std::bitset<limits::kScopeRecords>;

// Group::AgreeScope for a graph of any density. `records` give only the kinds and groups, `inputs`
// has the earlier records that each reads on this rank, and `used` those that its loss reads.
//
// On a residual stream each record depends on all before it. To list those would take the square of
// their number, so a rank sends only what the coordinator cannot work out. If that is still more
// than `most_inputs` in a message, it takes further rounds.
absl::StatusOr<std::vector<bool>> AgreeNeeds(Group& group, std::vector<ScopeRecord> records,
                                             std::vector<RecordSet> inputs, RecordSet used,
                                             std::string_view tag, size_t most_inputs = 1 << 19);

// Compares the members' numbers of microbatches, before they enter collectives that would not pair
// up. If all know theirs, that takes one round, and otherwise one for each microbatch. The minority
// is at fault in the ArgumentError, and on a tie all are. A loop over one window owns it.
class Lockstep {
 public:
  // `ranks` are the members' ranks in the job.
  Lockstep(Group group, std::vector<int> ranks, std::optional<int64_t> length)
      : group_(std::move(group)), ranks_(std::move(ranks)), length_(length.value_or(-1)) {}

  absl::Status Enter(bool is_last);  // Before each microbatch.
  absl::Status Leave();              // If the window ends with no last microbatch.

 private:
  // `left` is the microbatches to come: 0, 1, or 2 for any more.
  absl::Status Compare(int left);

  Group group_;
  std::vector<int> ranks_;
  int64_t length_;
  int64_t done_ = 0;
  bool is_agreed_ = false;
};

// Whether a worker of an elastic job outlives the error that ended its epoch. It is for a trainer
// that turns whatever fails into an Abort, and so cannot tell its own fault from a peer's symptom.
// A process keeps one through all its epochs, on its training thread.
class Survival {
 public:
  struct Verdict {
    bool goes_on = false;
    bool someone_leaves = false;  // All are alive, and one has been told to leave.
    bool reports = false;         // So that a log has the cause once, and from each one at fault.
    std::optional<Error> cause;   // If a later round has shown more than the error did.
  };

  // Every rank that met `error` calls it, as it may make rounds. `first_blamed` are the ranks that
  // the first failure named: cleaning up may fail too, on ranks that did not cause it.
  // `holds_state` is whether this worker brought a state to the epoch and has not yet restored it.
  Verdict Judge(Job& job, Error error, const std::vector<int>& first_blamed, bool holds_state,
                absl::FunctionRef<bool()> told_to_leave);

  // After an epoch that got as far as training.
  void NoteRestored() { doubts_ = 0; }

 private:
  bool IsToBlame(const Job& job, const std::vector<int>& blamed, bool holds_state);

  int doubts_ = 0;
};

}  // namespace gradcoord
