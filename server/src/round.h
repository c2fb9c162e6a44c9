#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "operation.h"
#include "signature.h"

namespace gradcoord::server {

// What the members of one open round have said. The group sees to it that each says it once.
class Round {
 public:
  explicit Round(GroupContext& group) : group_(group) {}

  void Add(int member, const v1::Contribution& contribution);
  void AddShardSums(int member, const v1::ShardSums& sums);

  // That of the first well-formed call.
  const Signature& signature() const { return signature_; }

  bool has_mismatch() const { return !others_.empty() || (operation_ && operation_->disputed()); }
  bool has_fault() const { return !faulty_ranks_.empty(); }

  // `name` is the round's, as in `round 3 of job "run1"`.
  Error MismatchError(const std::string& name) const;
  Error FaultError(const std::string& name) const;

  // Once every member is in, with no mismatch and no fault.
  Outcome Finish() { return operation_->Finish(); }

 private:
  void AddFault(int rank, const std::optional<Fault>& fault);

  GroupContext& group_;
  Signature signature_{.call = "abort"};
  std::unique_ptr<Operation> operation_;
  std::vector<int> agreeing_ranks_;
  std::vector<std::pair<int, Signature>> others_;
  std::vector<int> faulty_ranks_;
  std::vector<std::pair<int, Fault>> quoted_faults_;  // The first few with different reasons.
};

}  // namespace gradcoord::server
