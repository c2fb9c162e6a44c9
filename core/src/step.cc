#include "gradcoord/core/step.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"

namespace gradcoord {
namespace {

// These read the bits: under flush-to-zero a subnormal compares equal to 0.
bool IsZero(double finite) { return Decompose(finite).integer == 0; }
bool IsNonNegative(double value) {
  return std::isfinite(value) && (!std::signbit(value) || IsZero(value));
}
bool IsPositive(double value) { return IsNonNegative(value) && !IsZero(value); }

std::string Must(const char* name, double value, const char* rule) {
  return std::string(name) + " is " + FormatNumber(value) + "; it must be " + rule;
}

// Every digit of a count that is not negative; a float64 would round it.
std::string FormatCount(Int128 count) {
  return (count < 10 ? "" : FormatCount(count / 10)) + static_cast<char>('0' + count % 10);
}

Factor ToFactor(WideFloat value) {
  if (value.is_zero()) return {0, 0};
  Factor factor{WideFloat::FromInteger(value.mantissa(), -63).ToDouble(), value.exponent() + 63};
  if (factor.mantissa == 2) factor = {1, factor.exponent + 1};
  factor.exponent = std::clamp(factor.exponent, -Factor::kMaxExponent, Factor::kMaxExponent);
  return factor;
}

// Fills in the loss, and returns the weight before it is rounded.
WideFloat ResolveLoss(const LossTotals& loss, int loss_replicas, StepResult& result) {
  const auto per_copy = [&](const ExactSum& sum) {
    const CopiedSum term{static_cast<uint32_t>(loss_replicas), sum};
    return SumOfQuotients({&term, 1});
  };
  const bool finite = std::isfinite(loss.sum.nonfinite);
  const bool negative = loss.sum.finite.IsNegative();
  const auto with_sign = [&](WideFloat magnitude) {
    if (!finite) return loss.sum.ToDouble();
    return negative ? -magnitude.ToDouble() : magnitude.ToDouble();
  };
  const WideFloat weight = per_copy(loss.weight);
  result.weight = weight.ToDouble();
  result.count = static_cast<int64_t>(loss.count / loss_replicas);
  result.microbatches = static_cast<int64_t>(loss.microbatches);
  result.loss_sum = with_sign(per_copy(loss.sum.finite));
  if (!weight.is_zero()) {
    result.loss = with_sign(loss.sum.finite.Magnitude() / loss.weight.Magnitude());
  } else if (!finite) {
    result.loss = result.loss_sum;
  }
  return weight;
}

}  // namespace

std::optional<std::string> CheckSettings(const StepSettings& settings) {
  if (settings.max_norm && !IsPositive(*settings.max_norm)) {
    return Must("max_norm", *settings.max_norm, "finite and positive");
  }
  if (!IsNonNegative(settings.epsilon)) {
    return Must("epsilon", settings.epsilon, "finite and not negative");
  }
  if (!IsPositive(settings.loss_scale)) {
    return Must("loss_scale", settings.loss_scale, "finite and positive");
  }
  if (settings.loss_replicas < 1 || settings.loss_replicas > limits::kWorldSize) {
    return "loss_replicas is " + std::to_string(settings.loss_replicas) +
           "; it must be from 1 to the number of ranks";
  }
  if (settings.replica_check < ReplicaCheck::kError ||
      settings.replica_check > ReplicaCheck::kOff) {
    return "replica_check must be error, warn or off";
  }
  if (settings.divisor && *settings.divisor < 1) {
    return "divisor is " + std::to_string(*settings.divisor) + "; it must be positive";
  }
  if (!IsNonNegative(settings.replica_tolerance)) {
    return Must("replica_tolerance", settings.replica_tolerance, "finite and not negative");
  }
  return std::nullopt;
}

std::optional<std::string> CheckLoss(double weight, int64_t count) {
  if (!IsNonNegative(weight)) return Must("weight", weight, "finite and not negative");
  if (count < 0) return "count is " + std::to_string(count) + "; it must not be negative";
  return std::nullopt;
}

void LossTotals::Add(double loss_sum, double added_weight, int64_t added_count) {
  sum.Add(loss_sum);
  weight.Add(added_weight);
  count += added_count;
}

void LossTotals::Add(const LossTotals& other) {
  sum.Add(other.sum);
  weight.Add(other.weight);
  count += other.count;
  microbatches += other.microbatches;
}

std::optional<std::string> CheckLoss(const LossTotals& totals) {
  if (totals.weight.IsNegative()) return Must("weight", totals.weight.ToDouble(), "not negative");
  if (totals.count < 0 || totals.microbatches < 0) return "count must not be negative";
  return CheckTotals(totals, 1);
}

std::optional<std::string> CheckTotals(const LossTotals& totals, int loss_replicas) {
  if (std::max(totals.count / loss_replicas, totals.microbatches) >
      std::numeric_limits<int64_t>::max()) {
    return "the counts total more than 2^63 - 1";
  }
  if (totals.count % loss_replicas != 0) {
    return "the counts total " + FormatCount(totals.count) +
           ", which loss_replicas=" + std::to_string(loss_replicas) +
           " does not divide. Ranks that report the same loss must report the same count";
  }
  return std::nullopt;
}

ExactSum& GradientTotals::SquaresFor(uint32_t replicas) {
  for (CopiedSum& term : squares) {
    if (term.copies == replicas) return term.sum;
  }
  squares.emplace_back().copies = replicas;
  return squares.back().sum;
}

StepResult ResolveStep(const GradientTotals& gradients, const LossTotals* loss,
                       const StepSettings& settings) {
  StepResult result;
  result.maximum = gradients.maximum;
  WideFloat divisor(settings.loss_scale);
  if (loss != nullptr) {
    const WideFloat weight = ResolveLoss(*loss, settings.loss_replicas, result);
    divisor = divisor * (settings.divisor ? WideFloat::FromInteger(*settings.divisor, 0) : weight);
  }
  if (!std::isfinite(gradients.maximum)) {
    result.finite = false;
    result.norm = gradients.maximum;
    return result;
  }
  if (divisor.is_zero()) {
    result.factor = {0, 0};
    return result;
  }

  const WideFloat norm = SumOfQuotients(gradients.squares).Sqrt() / divisor;
  result.norm = norm.ToDouble();
  WideFloat coefficient(1.0);
  const WideFloat padded = norm + WideFloat(settings.epsilon);
  if (settings.max_norm && !padded.is_zero()) {
    const WideFloat ratio = WideFloat(*settings.max_norm) / padded;
    // Judged after rounding, so that a norm equal to the limit is never clipped by a stray bit.
    result.clipped = ratio.ToDouble() < 1;
    if (result.clipped) coefficient = ratio;
  }
  result.coefficient = coefficient.ToDouble();
  result.factor = ToFactor(coefficient / divisor);
  return result;
}

}  // namespace gradcoord
