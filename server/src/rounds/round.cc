#include "rounds/round.h"

#include <algorithm>

#include "gradcoord/core/limits.h"
#include "gradcoord/core/ranks_by_claim.h"
#include "gradcoord/core/text.h"

namespace gradcoord::server {
namespace {

constexpr size_t kQuotedFaults = 2;

std::unique_ptr<Operation> MakeOperation(const v1::Contribution& contribution,
                                         const Signature& signature, GroupContext& group) {
  if (contribution.has_declare()) return MakeDeclare(group);
  if (contribution.has_step()) return MakeStep(signature, group);
  if (contribution.has_agree_scope()) return MakeAgreeScope(group);
  if (contribution.has_announce_weights()) return MakeAnnounceWeights(group);
  if (contribution.has_match_groups()) return MakeMatchGroups(group);
  return MakeScalarOperation(contribution, group);
}

}  // namespace

void Round::Add(int member, const v1::Contribution& contribution, Time now) {
  const int rank = group_.ranks[member];
  last_rank_ = rank;
  last_entry_ = now;
  boundary_ = boundary_ && contribution.boundary();
  if (contribution.leaving()) leaving_.push_back(rank);
  if (contribution.has_failure()) {
    const bool layout = contribution.failure().kind() == v1::ERROR_KIND_LAYOUT;
    const v1::Failure::Source source = contribution.failure().source();
    has_timeout_ |= source == v1::Failure::SOURCE_ENGINE_TIMEOUT;
    return AddFault(
        rank,
        Error{layout ? ErrorKind::kLayout : ErrorKind::kArgument, contribution.failure().reason()},
        source != v1::Failure::SOURCE_OWN);
  }
  const v1::Step& step = contribution.step();
  is_rehearsal_ |= step.rehearsal();
  if (step.has_number()) number_ = std::max(number_.value_or(INT64_MIN), step.number());
  if (step.has_work() && std::ssize(group_.ranks) == group_.roster.size()) {
    group_.roster.pace.Add(rank, step.work());
    ++timed_;
  }
  Signature signature;
  if (auto fault = ReadSignature(contribution, signature)) return AddFault(rank, fault);
  if (operation_ == nullptr) {
    signature_ = std::move(signature);
    operation_ = MakeOperation(contribution, signature_, group_);
    agreeing_ranks_.reserve(group_.ranks.size());
  } else if (signature != signature_) {
    others_.emplace_back(rank, std::move(signature));
    return;
  }
  agreeing_ranks_.push_back(rank);
  AddFault(rank, operation_->Add(member, contribution));
}

void Round::AddShardSums(int member, const v1::ShardSums& sums) {
  AddFault(group_.ranks[member], operation_->AddShardSums(member, sums));
}

Error Round::MismatchError(const std::string& name) const {
  if (others_.empty()) return operation_->DisputeError();
  return ExplainMismatch(name, group_.roster, signature_, agreeing_ranks_, others_);
}

std::vector<int> Round::TimedOutRanks() const {
  return has_timeout_ && has_only_symptoms_ ? Ascending(faulty_ranks_) : std::vector<int>();
}

Error Round::FaultError(const std::string& name) const {
  Error error{quoted_faults_[0].second.kind, "", Ascending(faulty_ranks_)};
  error.message = name + " failed on " + group_.roster.Name(error.ranks);
  for (const auto& [rank, fault] : quoted_faults_) {
    if (error.message.ends_with('.')) error.message.pop_back();
    error.message += error.ranks.size() == 1 ? "" : ". Rank " + std::to_string(rank);
    error.message += ": " + fault.message;
  }
  return error;
}

void Round::AddFault(int rank, const std::optional<Error>& fault, bool is_symptom) {
  if (!fault || (is_symptom && !has_only_symptoms_)) return;
  if (!is_symptom && std::exchange(has_only_symptoms_, false)) {
    faulty_ranks_.clear();
    quoted_faults_.clear();
  }
  faulty_ranks_.push_back(rank);
  if (quoted_faults_.size() == kQuotedFaults) return;
  Error quoted{fault->kind, Printable(fault->message, limits::kReasonBytes)};
  if (quoted_faults_.empty() || quoted_faults_[0].second.message != quoted.message) {
    quoted_faults_.emplace_back(rank, std::move(quoted));
  }
}

}  // namespace gradcoord::server
