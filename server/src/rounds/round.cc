#include "rounds/round.h"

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
    return AddFault(rank, Error{layout ? ErrorKind::kLayout : ErrorKind::kArgument,
                                contribution.failure().reason()});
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

void Round::AddFault(int rank, const std::optional<Error>& fault) {
  if (!fault) return;
  faulty_ranks_.push_back(rank);
  if (quoted_faults_.size() == kQuotedFaults) return;
  Error quoted{fault->kind, Printable(fault->message, limits::kReasonBytes)};
  if (quoted_faults_.empty() || quoted_faults_[0].second.message != quoted.message) {
    quoted_faults_.emplace_back(rank, std::move(quoted));
  }
}

}  // namespace gradcoord::server
