#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "budget.h"
#include "gradcoord/core/error.h"
#include "gradcoord/core/limits.h"
#include "gradcoord/core/ranks_by_claim.h"
#include "gradcoord/proto/convert.h"
#include "operations/layouts.h"
#include "operations/signature.h"
#include "rounds/roster.h"

namespace gradcoord::server {

// Differences under this share of the global norm cannot matter to a step.
inline constexpr double kNegligibleShare = 1e-6;

// The group that a round belongs to, as its operation sees it. The Group owns it.
struct GroupContext {
  Roster& roster;
  Budget& budget;
  std::string title;       // `job "run1"`, or `group "data0" of job "run1"`.
  std::vector<int> ranks;  // Ascending. A member is an index into them.
  Layouts layouts;

  // Their ranks in the job, ascending.
  std::vector<int> RanksOf(std::span<const Holder> holders) const {
    std::vector<int> held_by;
    for (const Holder& holder : holders) held_by.push_back(ranks[holder.member]);
    return Ascending(std::move(held_by));
  }
};

struct Outcome {
  std::optional<Error> error;
  // One for all members, or one for each. Neither these nor an error: ask for the shard sums.
  std::vector<v1::Result> results;
};

// The arithmetic of one round, over contributions with one signature. It folds each in as it comes,
// and the order does not matter. Its Round owns it. Not thread-safe.
//
// An error from Add or AddShardSums says why that member's part cannot be used. The round fails in
// the member's name, and the operation is never finished.
//
// As it stands it is a barrier.
class Operation {
 public:
  explicit Operation(GroupContext& group, Use use = Use::kRound)
      : group_(group), memory_(group.budget, use) {}
  virtual ~Operation() = default;

  virtual std::optional<Error> Add(int /*member*/, const v1::Contribution& /*contribution*/) {
    return std::nullopt;
  }

  // Called when every member has been added, and again when all have answered an inquiry.
  virtual Outcome Finish() { return {.results = std::vector<v1::Result>(1)}; }

  // Whether the members so far disagree on something that the signature does not cover, and how.
  // The round then fails as for a mismatch, and is never finished.
  virtual bool disputed() const { return false; }
  virtual Error DisputeError() const { return {}; }

  virtual std::optional<Error> AddShardSums(int /*member*/, const v1::ShardSums& /*sums*/) {
    return std::nullopt;
  }

 protected:
  // Adds a member's loss to `totals`, and reserves the memory of any terms that are new.
  std::optional<Error> AddLoss(const v1::Loss& loss, LossTotals& totals, const char* what) {
    constexpr size_t kTermBytes = sizeof(LossTotals::Term) + kMapEntryBytes + limits::kNameBytes;
    const size_t terms = totals.terms.size();
    if (auto problem = proto::AddTo(loss, totals)) {
      return ArgumentError(std::string("its ") + what + " is malformed: " + *problem);
    }
    if (totals.terms.size() == terms) return std::nullopt;
    return memory_.Grow((totals.terms.size() - terms) * kTermBytes);
  }

  GroupContext& group_;
  Reservation memory_;  // For what it holds until its round ends.
};

std::unique_ptr<Operation> MakeDeclare(GroupContext& group);
std::unique_ptr<Operation> MakeStep(const Signature& signature, GroupContext& group);
std::unique_ptr<Operation> MakeAgreeScope(GroupContext& group);
std::unique_ptr<Operation> MakeAnnounceWeights(GroupContext& group);
std::unique_ptr<Operation> MakeMatchGroups(GroupContext& group);
// For every other call. One that carries no numbers is a barrier.
std::unique_ptr<Operation> MakeScalarOperation(const v1::Contribution& call, GroupContext& group);

}  // namespace gradcoord::server
