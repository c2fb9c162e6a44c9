#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "budget.h"
#include "gradcoord/core/error.h"
#include "operations/layouts.h"
#include "operations/signature.h"
#include "rounds/roster.h"

namespace gradcoord::server {

// The group that a round belongs to, as its operation sees it. The Group owns it.
struct GroupContext {
  Roster& roster;
  Budget& budget;
  std::string title;       // `job "run1"`, or `group "data0" of job "run1"`.
  std::vector<int> ranks;  // Ascending. A member is an index into them.
  Layouts layouts;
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
};

std::unique_ptr<Operation> MakeAllReduce(const Signature& signature, GroupContext& group);
std::unique_ptr<Operation> MakeAllGather(const Signature& signature, GroupContext& group);
std::unique_ptr<Operation> MakeDeclare(GroupContext& group);
std::unique_ptr<Operation> MakeStep(const Signature& signature, GroupContext& group);
std::unique_ptr<Operation> MakeCompleteLoss(GroupContext& group);
std::unique_ptr<Operation> MakeAgreeScope(GroupContext& group);

}  // namespace gradcoord::server
