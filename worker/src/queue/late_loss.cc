#include "queue/late_loss.h"

#include <cmath>
#include <cstring>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"

namespace gradcoord::worker {
namespace {

template <typename Number>
Number TakeNumber(const Late<Number>& late, const std::byte*& fetched) {
  if (const auto* known = std::get_if<Number>(&late)) return *known;
  Number number = 0;
  std::memcpy(&number, fetched, sizeof number);
  fetched += sizeof number;
  return number;
}

}  // namespace

void ListFetches(const QueuedLoss& loss, std::vector<kernels::Fetch>& fetches) {
  const auto list = [&]<typename Number>(const Late<Number>& late, size_t first_own) {
    const auto* address = std::get_if<const Number*>(&late);
    if (address == nullptr) return;
    // Each costs the host a call. Neighbours of different microbatches may be in two allocations.
    kernels::Fetch* last = fetches.size() > first_own ? &fetches.back() : nullptr;
    const void* data = *address;
    if (last != nullptr && static_cast<const std::byte*>(last->data) + last->bytes == data) {
      last->bytes += sizeof(Number);
    } else {
      fetches.push_back({data, sizeof(Number)});
    }
  };
  for (const auto& [loss_sum, weight, count, number, term] : loss.microbatches) {
    const size_t first_own = fetches.size();
    list(loss_sum, first_own);
    list(weight, first_own);
    list(count, first_own);
  }
  for (const QueuedLoss::Activations& each : loss.activations) list(each.largest, fetches.size());
  for (const QueuedLoss::Condition& condition : loss.conditions) {
    list(condition.value, fetches.size());
  }
}

std::optional<std::string> TotalOf(const QueuedLoss& loss, const std::byte* fetched,
                                   OriginSearch& origin, LossTotals& totals) {
  totals = loss.totals;
  for (const QueuedLoss::Microbatch& microbatch : loss.microbatches) {
    const double loss_sum = TakeNumber(microbatch.loss_sum, fetched);
    const double weight = TakeNumber(microbatch.weight, fetched);
    const int64_t count = TakeNumber(microbatch.count, fetched);
    if (auto problem = CheckLoss(weight, count)) return problem;
    totals.AddTerm(microbatch.term, loss_sum, weight, count);
    if (weight != 0 && !std::isfinite(loss_sum)) origin.NoteLoss(microbatch.number);
  }
  for (const auto& [largest, microbatch, stage] : loss.activations) {
    if (!std::isfinite(TakeNumber(largest, fetched))) origin.NoteActivations(microbatch, stage);
  }
  for (const QueuedLoss::Condition& condition : loss.conditions) {
    const double value = TakeNumber(condition.value, fetched);
    if (value == condition.expected) continue;
    return absl::StrReplaceAll(condition.problem, {{"{}", absl::StrFormat("%.6g", value)}});
  }
  return std::nullopt;
}

}  // namespace gradcoord::worker
