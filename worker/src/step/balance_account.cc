#include "step/balance_account.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "gradcoord/core/limits.h"
#include "gradcoord/proto/repeated.h"

namespace gradcoord::worker {

void BalanceAccount::AddFetched(const std::byte* projections) {
  for (Line& line : lines_) {
    sketch::Projection pair[2];
    std::memcpy(&pair, projections + line.index * sizeof pair, sizeof pair);
    kernels::AddWeighted(pair[0], 1, line.produced);
    kernels::AddWeighted(pair[1], 1, line.arrived);
  }
}

void BalanceAccount::Summarise(v1::Balance& balance) const {
  balance.set_warn(warns_);
  balance.set_sets(sets_);
  std::array<v1::Balance::Total*, sketch::kBalanceSets> totals{};
  for (const Line& line : lines_) {
    const Balance::Entry& entry = *line.entry;
    balance.set_terms(std::max(balance.terms(), line.terms));
    if (line.produced.squares == 0 && line.arrived.squares == 0) continue;
    v1::Balance::Total*& total = totals[entry.set];
    if (total == nullptr) {
      (total = balance.add_totals())->set_set(entry.set);
      proto::Pad(total->mutable_gap(), sketch::kBuckets);
    }
    const auto size = static_cast<double>(TotalElements(entry.shard));
    total->set_variance(total->variance() + line.Variance() / size);
    if (line.IsUntouched()) continue;
    const auto gap = sketch::Plus(line.arrived.sums, -entry.path.caller_sums, line.produced.sums);
    for (int b = 0; b < sketch::kBuckets; ++b) {
      total->set_gap(b, total->gap(b) + gap[b] / std::sqrt(size));
    }
  }
}

void BalanceAccount::Itemise(v1::ShardSums& sums) const {
  for (const Line& line : lines_) {
    const GradientPath& path = line.entry->path;
    const auto produced = sketch::Plus({}, path.caller_sums, line.produced.sums);
    v1::PartitionBalance& part = *sums.add_balances();
    part.set_name(line.entry->shard.name);
    part.mutable_produced()->Assign(produced.begin(), produced.end());
    part.mutable_arrived()->Assign(line.arrived.sums.begin(), line.arrived.sums.end());
    part.set_variance(line.Variance());
    part.set_other_ratio(std::max(path.caller_may_sum / path.caller_sums, 1.0));
    part.set_untouched(line.IsUntouched());
  }
  constexpr size_t kEnvelopeBytes = 16;
  if (sums.ByteSizeLong() + kEnvelopeBytes <= limits::kRequestBytes) return;
  sums.clear_balances();
  sums.set_balances_left_out(true);
}

void BalanceAccount::FindOriginOnGpu(OriginSearch& search) const {
  const Line* first = nullptr;
  for (const Line& line : lines_) {
    if (line.queued == 0 || std::isfinite(line.produced.squares)) continue;
    if (first == nullptr || line.queued < first->queued) first = &line;
  }
  if (first != nullptr) search.NoteGradientOfWindow(first->entry->shard.name);
}

double BalanceAccount::Line::Variance() const {
  const double squares = entry->path.caller_sums * produced.squares + arrived.squares;
  // A value that is too small for float16 can lose this much, whatever its size.
  const double underflow = entry->path.narrowest == DType::kFloat16 ? 0x1p-25 : 0;
  return rounding * rounding * squares +
         underflow * underflow * static_cast<double>(TotalElements(entry->shard));
}

bool BalanceAccount::Line::IsUntouched() const {
  const double gap = sketch::Norm(sketch::Plus(arrived.sums, -1, produced.sums));
  // Both sides are one copy's share of the gradient, and the variance is that of the whole.
  const double variance = Variance() / (entry->path.caller_sums * entry->shard.replicas);
  return entry->path.caller_sums > 1 &&
         gap <= sketch::RoundingAllowance(static_cast<double>(terms + 1), variance);
}

}  // namespace gradcoord::worker
