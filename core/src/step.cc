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

WideFloat PerCopy(const ExactSum& sum, int loss_replicas) {
  const CopiedSum term{static_cast<uint32_t>(loss_replicas), sum};
  return SumOfQuotients({&term, 1});
}

double WithSignOf(const FloatSum& sum, WideFloat magnitude) {
  if (!std::isfinite(sum.nonfinite)) return sum.ToDouble();
  return sum.finite.IsNegative() ? -magnitude.ToDouble() : magnitude.ToDouble();
}

double MeanOf(const FloatSum& sum, const ExactSum& weight) {
  const WideFloat divisor = weight.Magnitude();
  if (!divisor.is_zero()) return WithSignOf(sum, sum.finite.Magnitude() / divisor);
  return std::isfinite(sum.nonfinite) ? 0 : sum.ToDouble();
}

// Fills in the loss, and returns the weight before it is rounded.
WideFloat ResolveLoss(const LossTotals& loss, int loss_replicas, StepResult& result) {
  const WideFloat weight = PerCopy(loss.weight, loss_replicas);
  result.weight = weight.ToDouble();
  result.count = static_cast<int64_t>(loss.count / loss_replicas);
  result.microbatches = static_cast<int64_t>(loss.microbatches);
  result.loss_sum = WithSignOf(loss.sum, PerCopy(loss.sum.finite, loss_replicas));
  result.loss = MeanOf(loss.sum, loss.weight);
  if (loss.terms.empty()) return weight;
  FloatSum total;
  for (const auto& [name, term] : loss.terms) {
    total.Add(result.losses[name] = MeanOf(term.sum, term.weight));
    result.weights[name] = PerCopy(term.weight, loss_replicas).ToDouble();
  }
  result.loss = total.ToDouble();
  return weight;
}

// Fills in the loss, if there is one, and returns what the stored gradients are divided by.
WideFloat ResolveDivisor(const LossTotals* loss, const StepSettings& settings, StepResult& result) {
  const WideFloat scale(settings.loss_scale);
  if (loss == nullptr) return scale;
  const WideFloat weight = ResolveLoss(*loss, settings.loss_replicas, result);
  return scale * (settings.divisor ? WideFloat::FromInteger(*settings.divisor, 0) : weight);
}

// A `max_norm` of 0 is none.
GroupClip ClipOf(const GradientTotals& gradients, WideFloat divisor, double max_norm,
                 double epsilon) {
  if (!std::isfinite(gradients.maximum)) return {.norm = gradients.maximum};
  if (divisor.is_zero()) return {.factor = {0, 0}};
  const WideFloat norm = SumOfQuotients(gradients.squares).Sqrt() / divisor;
  WideFloat coefficient(1.0);
  const WideFloat padded = norm + WideFloat(epsilon);
  if (!IsZero(max_norm) && !padded.is_zero()) {
    const WideFloat ratio = WideFloat(max_norm) / padded;
    // Judged after rounding, so that a norm equal to the limit is never clipped by a stray bit.
    if (ratio.ToDouble() < 1) coefficient = ratio;
  }
  return {.norm = norm.ToDouble(),
          .coefficient = coefficient.ToDouble(),
          .factor = ToFactor(coefficient / divisor)};
}

std::optional<std::string> CheckGroupSettings(const StepSettings& settings) {
  if (settings.norms_by_partition && !settings.norms.empty()) {
    return "norms are by group or by partition, and cannot be both";
  }
  if (settings.limits.size() > limits::kGroupLimits) {
    return "max_norm has " + std::to_string(settings.limits.size()) + " patterns; the limit is " +
           std::to_string(limits::kGroupLimits);
  }
  for (const auto& [pattern, max_norm] : settings.limits) {
    if (!max_norm || IsPositive(*max_norm)) continue;
    return Must(("max_norm of " + Quote(pattern)).c_str(), *max_norm, "finite and positive");
  }
  return std::nullopt;
}

template <typename Map>
std::optional<std::string> CheckTermNames(const Map& terms) {
  if (terms.size() > limits::kLossTerms) {
    return "the loss has " + std::to_string(terms.size()) + " terms; the limit is " +
           std::to_string(limits::kLossTerms);
  }
  for (const auto& [name, term] : terms) {
    if (auto problem = CheckName("a loss term's name", name, limits::kNameBytes)) return problem;
  }
  return std::nullopt;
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
  if (auto problem = CheckGroupSettings(settings)) return problem;
  return settings.skip ? CheckSkip(*settings.skip) : std::nullopt;
}

std::optional<std::string> CheckLoss(double weight, int64_t count) {
  if (!IsNonNegative(weight)) return Must("weight", weight, "finite and not negative");
  if (count < 0) return "count is " + std::to_string(count) + "; it must not be negative";
  return std::nullopt;
}

std::optional<std::string> CheckWeights(const TermWeights& weights) {
  if (weights.size() == 1 && weights.contains("")) return CheckLoss(weights.at(""), 0);
  if (weights.contains("")) return "the weights mix one number with named terms. Name every term";
  for (const auto& [name, weight] : weights) {
    if (auto problem = CheckLoss(weight, 0)) return "in term " + Quote(name) + ", " + *problem;
  }
  return CheckTermNames(weights);
}

void LossTotals::Add(double loss_sum, double added_weight, int64_t added_count) {
  sum.Add(loss_sum);
  weight.Add(added_weight);
  count += added_count;
}

void LossTotals::AddTerm(const std::string& term, double loss_sum, double added_weight,
                         int64_t added_count) {
  if (IsZero(added_weight)) loss_sum = 0;  // It may be a mean of nothing.
  Add(loss_sum, added_weight, added_count);
  if (term.empty()) return;
  Term& own = terms[term];
  own.sum.Add(loss_sum);
  own.weight.Add(added_weight);
}

void LossTotals::Add(const LossTotals& other) {
  for (const auto& [name, term] : other.terms) {
    terms[name].sum.Add(term.sum);
    terms[name].weight.Add(term.weight);
  }
  sum.Add(other.sum);
  weight.Add(other.weight);
  count += other.count;
  microbatches += other.microbatches;
}

std::optional<std::string> CheckLoss(const LossTotals& totals) {
  if (totals.weight.IsNegative()) return Must("weight", totals.weight.ToDouble(), "not negative");
  if (totals.count < 0 || totals.microbatches < 0) return "count must not be negative";
  if (auto problem = CheckTermNames(totals.terms)) return problem;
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
  result.finite = std::isfinite(gradients.maximum);
  const WideFloat divisor = ResolveDivisor(loss, settings, result);
  const GroupClip clip =
      ClipOf(gradients, divisor, settings.max_norm.value_or(0), settings.epsilon);
  result.norm = clip.norm;
  result.coefficient = clip.coefficient;
  result.clipped = clip.coefficient < 1;
  result.factor = clip.factor;
  return result;
}

std::vector<double> ResolveGroups(const GroupTotals& totals, const LossTotals* loss,
                                  const StepSettings& settings, StepResult& result) {
  const WideFloat divisor = ResolveDivisor(loss, settings, result);
  std::vector<double> norms(totals.groups.size() - totals.limits.size());
  size_t group = 0;
  for (double& norm : norms) norm = ClipOf(totals.groups[group++], divisor, 0, 0).norm;
  if (totals.limits.empty()) return norms;

  result.coefficient = 1;
  for (const double limit : totals.limits) {
    GroupClip clip = ClipOf(totals.groups[group++], divisor, limit, settings.epsilon);
    if (!result.finite) clip = {.norm = clip.norm};
    result.coefficient = std::min(result.coefficient, clip.coefficient);
    result.limits.push_back(clip);
  }
  result.clipped = result.coefficient < 1;
  result.factor = result.limits.back().factor;
  return norms;
}

void ResolveSpike(const SkipSpikes& rule, SpikeHistory& history, StepResult& result) {
  result.skipped = result.finite && result.norm > 0 && JudgeSpike(rule, result.norm, history);
  if (!result.skipped) return;
  result.clipped = false;
  result.coefficient = 0;
  result.factor = {0, 0};
  for (GroupClip& clip : result.limits) clip = {clip.pattern, clip.norm, 0, {0, 0}};
}

}  // namespace gradcoord
