#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "operations/operation.h"
#include "operations/signature.h"

namespace gradcoord::server {

// What the members of one open round have said, and when. Its Group owns it, and sees to it that
// each says it once. Not thread-safe.
class Round {
 public:
  Round(GroupContext& group, Time now) : group_(group), since_(now) {}

  void Add(int member, const v1::Contribution& contribution, Time now);
  void AddShardSums(int member, const v1::ShardSums& sums);

  // That of the first well-formed call.
  const Signature& signature() const { return signature_; }

  Time since() const { return since_; }
  Time last_entry() const { return last_entry_; }
  int last_rank() const { return last_rank_; }

  // Of a step. It is timed if it is of all the job's ranks, and each has reported its work.
  bool is_timed() const { return timed_ == group_.roster.size(); }
  bool is_rehearsal() const { return is_rehearsal_; }
  std::optional<int64_t> step_number() const {
    return number_ ? number_ : signature_.settings.step;
  }

  // Whether it is a step's boundary for all so far, and which of them want to leave there.
  bool boundary() const { return boundary_; }
  const std::vector<int>& leaving() const { return leaving_; }

  // Since when it has been sure to fail.
  const std::optional<Time>& doomed_since() const { return doomed_since_; }
  void MarkDoomed(Time now) { doomed_since_ = doomed_since_.value_or(now); }
  bool MarkWarned() { return !std::exchange(warned_, true); }  // False if it already was.

  bool has_mismatch() const { return !others_.empty() || (operation_ && operation_->disputed()); }
  bool has_only_symptoms() const { return has_only_symptoms_; }  // Of its faults.
  bool has_fault() const { return !faulty_ranks_.empty(); }

  // The ranks that have failed, if all blame the engine and its wait has timed out on some.
  std::vector<int> TimedOutRanks() const;

  // `name` is the round's, as in `round 3 of job "run1"`.
  Error MismatchError(const std::string& name) const;
  Error FaultError(const std::string& name) const;

  // Once every member is in, with no mismatch and no fault.
  Outcome Finish() { return operation_->Finish(); }

 private:
  void AddFault(int rank, const std::optional<Error>& fault, bool is_symptom = false);

  GroupContext& group_;
  Time since_;
  Time last_entry_{};
  int last_rank_ = 0;
  int timed_ = 0;
  bool is_rehearsal_ = false;
  std::optional<int64_t> number_;
  bool boundary_ = true;
  std::vector<int> leaving_;
  std::optional<Time> doomed_since_;
  bool warned_ = false;

  Signature signature_{.call = "abort"};
  std::unique_ptr<Operation> operation_;
  std::vector<int> agreeing_ranks_;
  std::vector<std::pair<int, Signature>> others_;
  // Symptoms count only while there is nothing else.
  bool has_only_symptoms_ = true;
  bool has_timeout_ = false;
  std::vector<int> faulty_ranks_;
  std::vector<std::pair<int, Error>> quoted_faults_;  // The first few with different reasons.
};

}  // namespace gradcoord::server
