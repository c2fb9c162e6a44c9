#include <algorithm>

#include "gradcoord/worker/agreement.h"

namespace gradcoord {
namespace {

// How often in a row a holder may fail to start beside newcomers, and take it for their fault.
constexpr int kDoubts = 3;

}  // namespace

Survival::Verdict Survival::Judge(Job& job, Error error, const std::vector<int>& first_blamed,
                                  bool holds_state, absl::FunctionRef<bool()> told_to_leave) {
  const bool at_fault = IsToBlame(job, first_blamed, holds_state);
  Verdict verdict;
  // The engine may notice a death before the coordinator does. A round shows if all are alive.
  while (error.kind == ErrorKind::kArgument && !verdict.goes_on) {
    const absl::StatusOr<bool> leaving = AnyRank(job, told_to_leave(), "alive");
    if (!leaving.ok()) {
      verdict.cause = error = ErrorOf(leaving.status()).value_or(Error{ErrorKind::kUnavailable});
      continue;
    }
    // The signal to leave often ends a loader's processes too, which is no fault of the worker's.
    if (at_fault && !told_to_leave()) return verdict;
    verdict.goes_on = true;
    verdict.someone_leaves = *leaving;
  }
  verdict.goes_on |= error.kind == ErrorKind::kMembershipChanged || error.kind == ErrorKind::kStall;
  int first_sound = 0;
  while (std::ranges::binary_search(error.ranks, first_sound)) ++first_sound;
  verdict.reports = at_fault || first_sound == job.rank() || first_sound == job.world_size();
  return verdict;
}

// A newcomer with another model can make the engine fail on all, which must not cost the state.
bool Survival::IsToBlame(const Job& job, const std::vector<int>& blamed, bool holds_state) {
  if (!std::ranges::binary_search(blamed, job.rank())) return false;
  const std::vector<int> holders = job.holders();
  if (!holds_state || std::ssize(holders) == job.world_size()) return true;
  return std::ranges::includes(holders, blamed) && ++doubts_ > kDoubts;
}

}  // namespace gradcoord
