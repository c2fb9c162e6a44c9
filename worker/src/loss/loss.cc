#include "gradcoord/worker/loss.h"

#include <string>
#include <utility>

#include "gradcoord/client/status.h"
#include "gradcoord/kernels/backends.h"

namespace gradcoord {
namespace {

std::optional<Error> Sum(const LossTerms& terms, kernels::TermStats& stats) {
  // Terms are one value a token, too few to be worth more threads.
  thread_local kernels::Backends backends(1);
  return backends.SumTerms(terms, stats);
}

}  // namespace

absl::StatusOr<LossTotals> ReduceTerms(const LossTerms& terms) {
  const auto refuse = [](const std::string& problem) {
    return ToStatus({ErrorKind::kArgument, "the loss terms are wrong: " + problem});
  };
  kernels::TermStats stats;
  if (auto error = Sum(terms, stats)) {
    return refuse(error->message);
  }
  if (stats.bad_normalizer) {
    return refuse("a valid position's normalizer is negative or not finite");
  }
  return LossTotals{stats.values, stats.normalizers, stats.count};
}

absl::StatusOr<LocalLoss> ReadLoss(const TensorView& loss_sum, const TensorView& weight) {
  for (const auto& [name, view] : {std::pair("`loss_sum` ", loss_sum), {"`weight` ", weight}}) {
    if (auto problem = kernels::CheckFloats(view, loss_sum.device, 1)) {
      return ToStatus({ErrorKind::kArgument, name + *problem});
    }
  }
  // The exact sum of one term is that term, and a GPU sends both in one transfer.
  kernels::TermStats stats;
  if (auto error = Sum({loss_sum, weight}, stats)) return ToStatus(*error);
  const FloatSum any_weight{stats.normalizers, stats.nonfinite_normalizers};
  return LocalLoss{stats.values.ToDouble(), any_weight.ToDouble()};
}

}  // namespace gradcoord
