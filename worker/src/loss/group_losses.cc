// A group's rounds for losses: their totals, and the scope of their collectives.

#include <utility>

#include "context.h"
#include "gradcoord/proto/convert.h"
#include "gradcoord/worker/group.h"

namespace gradcoord {

absl::StatusOr<CompletedLoss> Group::CompleteLoss(const LossTerms& terms, std::string_view tag) {
  const absl::StatusOr<LossTotals> totals = ReduceTerms(terms);
  if (!totals.ok()) return Abort(std::string{totals.status().message()});
  return CompleteTotals(*totals, tag);
}

absl::StatusOr<CompletedLoss> Group::CompleteTotals(const LossTotals& totals,
                                                    std::string_view tag) {
  if (auto problem = CheckLoss(totals)) return Abort(*problem);
  v1::Contribution contribution;
  proto::Encode(totals, *contribution.mutable_complete_loss()->mutable_loss());
  const absl::StatusOr<v1::Result> result =
      worker::RunTagged(channel_, std::move(contribution), tag);
  if (!result.ok()) return result.status();
  if (!result->has_loss()) return worker::MalformedReply("complete_loss");
  const v1::GlobalLoss& global = result->loss();
  return CompletedLoss{totals.sum.ToDouble(), totals.weight.ToDouble(), global.sum(),
                       global.weight(),       global.count(),           global.mean()};
}

absl::StatusOr<std::vector<bool>> Group::AgreeScope(std::span<const ScopeRecord> records,
                                                    std::string_view tag) {
  if (auto problem = CheckScope(records)) return Abort(*problem);
  v1::Contribution contribution;
  v1::AgreeScope& scope = *contribution.mutable_agree_scope();
  for (const ScopeRecord& record : records) proto::Encode(record, *scope.add_records());
  const absl::StatusOr<v1::Result> result =
      worker::RunTagged(channel_, std::move(contribution), tag);
  if (!result.ok()) return result.status();
  const auto& needed = result->scope().needed();
  if (static_cast<size_t>(needed.size()) != records.size()) {
    return worker::MalformedReply("agree_scope");
  }
  return std::vector<bool>(needed.begin(), needed.end());
}

}  // namespace gradcoord
