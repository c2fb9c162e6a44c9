#include "gradcoord/proto/convert.h"

#include <cmath>

#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"

namespace gradcoord::proto {
namespace {

template <typename Message>
std::optional<Factor> DecodeFactor(const Message& message) {
  const Factor factor{message.factor_mantissa(), message.factor_exponent()};
  const bool normal = factor.mantissa >= 1 && factor.mantissa < 2 &&
                      factor.exponent >= -Factor::kMaxExponent &&
                      factor.exponent <= Factor::kMaxExponent;
  return normal || factor == Factor{0, 0} ? std::optional(factor) : std::nullopt;
}

// These two take a whole loss, or one of its terms.
template <typename Totals, typename Message>
void EncodeSums(const Totals& loss, Message& out) {
  Encode(loss.sum.finite, *out.mutable_sum());
  out.set_nonfinite(loss.sum.nonfinite);
  Encode(loss.weight, *out.mutable_weight());
}

template <typename Message, typename Totals>
std::optional<std::string> AddSums(const Message& loss, Totals& totals) {
  if (loss.weight().negative()) return "its weight is negative";
  if (!AddTo(loss.sum(), totals.sum.finite) || !AddTo(loss.weight(), totals.weight)) {
    return "its loss or weight is outside the range of an exact sum";
  }
  if (!std::isfinite(loss.nonfinite())) totals.sum.Add(loss.nonfinite());
  return std::nullopt;
}

}  // namespace

void Encode(const Error& error, v1::Error& out) {
  out.set_kind(static_cast<v1::ErrorKind>(error.kind));
  out.set_message(Printable(error.message, limits::kErrorBytes));
  out.mutable_ranks()->Assign(error.ranks.begin(), error.ranks.end());
}

Error Decode(const v1::Error& error) {
  // A newer coordinator may have kinds that this build lacks.
  const bool known = error.kind() != v1::ERROR_KIND_UNSPECIFIED && ErrorKind_IsValid(error.kind());
  return {known ? static_cast<ErrorKind>(error.kind()) : ErrorKind::kUnavailable,
          error.message(),
          {error.ranks().begin(), error.ranks().end()}};
}

void Encode(const ExactSum& sum, v1::ExactSum& out) {
  const ExactSum::Digits digits = sum.ToDigits();
  out.set_negative(digits.negative());
  out.set_first_limb(digits.first_limb());
  out.mutable_limbs()->Assign(digits.limbs().begin(), digits.limbs().end());
}

bool AddTo(const v1::ExactSum& sum, ExactSum& total) {
  return total.AddLimbs(sum.negative(), sum.first_limb(),
                        {sum.limbs().data(), static_cast<size_t>(sum.limbs_size())});
}

void Encode(const Shard& shard, v1::Shard& out) {
  out.set_name(shard.name);
  out.mutable_shape()->Assign(shard.shape.begin(), shard.shape.end());
  out.set_shard_rank(shard.shard_rank);
  out.set_shard_world(shard.shard_world);
  out.set_replicas(shard.replicas);
  if (shard.elements) out.set_elements(*shard.elements);
  out.set_frozen(shard.frozen);
}

Shard Decode(const v1::Shard& shard) {
  return {.name = shard.name(),
          .shape = {shard.shape().begin(), shard.shape().end()},
          .shard_rank = shard.shard_rank(),
          .shard_world = shard.shard_world(),
          .replicas = shard.replicas(),
          .elements = shard.has_elements() ? std::optional(shard.elements()) : std::nullopt,
          .frozen = shard.frozen()};
}

void Encode(const StepSettings& settings, v1::StepSettings& out) {
  if (settings.max_norm) out.set_max_norm(*settings.max_norm);
  out.set_epsilon(settings.epsilon);
  out.set_loss_scale(settings.loss_scale);
  out.set_loss_replicas(settings.loss_replicas);
  if (settings.step) out.set_step(*settings.step);
  out.set_replica_check(static_cast<v1::ReplicaCheck>(settings.replica_check));
  out.set_replica_tolerance(settings.replica_tolerance);
  if (settings.divisor) out.set_divisor(*settings.divisor);
  if (!settings.skip) return;
  out.mutable_skip()->set_window(settings.skip->window);
  out.mutable_skip()->set_sigmas(settings.skip->sigmas);
  out.mutable_skip()->set_patience(settings.skip->patience);
}

StepSettings Decode(const v1::StepSettings& settings) {
  const v1::SkipSpikes& skip = settings.skip();
  const SkipSpikes rule{skip.window(), skip.sigmas(), skip.patience()};
  return {.max_norm = settings.has_max_norm() ? std::optional(settings.max_norm()) : std::nullopt,
          .epsilon = settings.epsilon(),
          .loss_scale = settings.loss_scale(),
          .loss_replicas = settings.loss_replicas(),
          .step = settings.has_step() ? std::optional(settings.step()) : std::nullopt,
          .replica_check = static_cast<ReplicaCheck>(settings.replica_check()),
          .replica_tolerance = settings.replica_tolerance(),
          .divisor = settings.has_divisor() ? std::optional(settings.divisor()) : std::nullopt,
          .skip = settings.has_skip() ? std::optional(rule) : std::nullopt};
}

void Encode(const LossTotals& loss, v1::Loss& out) {
  EncodeSums(loss, out);
  out.set_count(static_cast<int64_t>(loss.count));
  out.set_microbatches(static_cast<int64_t>(loss.microbatches));
  out.clear_terms();
  for (const auto& [name, term] : loss.terms) {
    v1::Loss::Term& encoded = *out.add_terms();
    encoded.set_name(name);
    EncodeSums(term, encoded);
  }
}

std::optional<std::string> AddTo(const v1::Loss& loss, LossTotals& totals) {
  if (auto problem = AddSums(loss, totals)) return problem;
  if (loss.count() < 0 || loss.microbatches() < 0) return "its count is negative";
  totals.count += loss.count();
  totals.microbatches += loss.microbatches();
  for (const v1::Loss::Term& term : loss.terms()) {
    if (auto problem = CheckName("a loss term's name", term.name(), limits::kNameBytes)) {
      return problem;
    }
    if (totals.terms.size() >= limits::kLossTerms && !totals.terms.contains(term.name())) {
      return "the loss has more than " + std::to_string(limits::kLossTerms) + " terms";
    }
    if (auto problem = AddSums(term, totals.terms[term.name()])) return problem;
  }
  return std::nullopt;
}

void Encode(const TermWeights& weights, v1::Weights& out) {
  for (const auto& [name, weight] : weights) {
    v1::Weights::Term& term = *out.add_terms();
    term.set_name(name);
    term.set_weight(weight);
  }
}

std::optional<std::string> Decode(const v1::Weights& weights, TermWeights& out) {
  out.clear();
  for (const v1::Weights::Term& term : weights.terms()) {
    if (!out.emplace(term.name(), term.weight()).second) {
      return "it names the term " + Quote(term.name()) + " twice";
    }
    if (out.size() > limits::kLossTerms) break;
  }
  return CheckWeights(out);
}

std::optional<std::string> CheckGroupSums(const v1::GroupSums& groups) {
  if (groups.norms() > limits::kNormGroups ||
      static_cast<size_t>(groups.limits_size()) > limits::kGroupLimits + 1) {
    return "it has more than " + std::to_string(limits::kNormGroups) + " norms or " +
           std::to_string(limits::kGroupLimits) + " limits";
  }
  for (const double limit : groups.limits()) {
    if (!std::isfinite(limit) || limit < 0) return "it has the limit " + FormatNumber(limit);
  }
  return std::nullopt;
}

GroupTotals EmptyTotals(const v1::GroupSums& groups) {
  return {std::vector<GradientTotals>(groups.norms() + groups.limits_size()),
          {groups.limits().begin(), groups.limits().end()}};
}

bool AddTo(const v1::GroupSums::Sum& sum, GradientTotals& totals) {
  if (sum.replicas() == 0 || sum.nonfinite() < 0 || sum.squares().negative()) return false;
  totals.maximum = Maximum(totals.maximum, sum.nonfinite());
  return AddTo(sum.squares(), totals.SquaresFor(sum.replicas()));
}

void Encode(const SpikeHistory& history, v1::SpikeHistory& out) {
  out.set_steps(history.steps);
  out.mutable_norms()->Assign(history.norms.begin(), history.norms.end());
  out.clear_skipped();
  for (const bool skipped : history.skipped) out.add_skipped(skipped);
}

SpikeHistory Decode(const v1::SpikeHistory& history) {
  return {history.steps(),
          {history.norms().begin(), history.norms().end()},
          {history.skipped().begin(), history.skipped().end()}};
}

void Encode(const Origin& origin, v1::Origin& out) {
  out.mutable_ranks()->Assign(origin.ranks.begin(), origin.ranks.end());
  if (origin.microbatch) out.set_microbatch(*origin.microbatch);
  out.set_parameter(origin.parameter);
  out.set_place(static_cast<v1::Origin::Place>(origin.place));
}

Origin Decode(const v1::Origin& origin) {
  const bool known = v1::Origin::Place_IsValid(origin.place());
  return {{origin.ranks().begin(), origin.ranks().end()},
          origin.has_microbatch() ? std::optional(origin.microbatch()) : std::nullopt,
          origin.parameter(),
          known ? static_cast<Origin::Place>(origin.place()) : Origin::Place::kGradient};
}

void Encode(const StepResult& result, v1::StepResult& out) {
  out.set_norm(result.norm);
  out.set_maximum(result.maximum);
  out.set_coefficient(result.coefficient);
  out.set_clipped(result.clipped);
  out.set_finite(result.finite);
  out.mutable_nonfinite_ranks()->Assign(result.nonfinite_ranks.begin(),
                                        result.nonfinite_ranks.end());
  out.set_nonfinite_partition(result.nonfinite_partition);
  out.set_loss(result.loss);
  out.set_loss_sum(result.loss_sum);
  out.set_weight(result.weight);
  out.set_count(result.count);
  out.set_microbatches(result.microbatches);
  out.set_factor_mantissa(result.factor.mantissa);
  out.set_factor_exponent(result.factor.exponent);
  out.set_warning(Printable(result.warning, limits::kErrorBytes));
  out.mutable_vetoed_by()->Assign(result.vetoed_by.begin(), result.vetoed_by.end());
  if (result.origin) Encode(*result.origin, *out.mutable_origin());
  out.set_skipped(result.skipped);
  for (const auto& [name, loss] : result.losses) {
    v1::StepResult::Term& term = *out.add_terms();
    term.set_name(name);
    term.set_loss(loss);
    term.set_weight(result.weights.at(name));
  }
  for (const GroupClip& limit : result.limits) {
    v1::StepResult::Clip& clip = *out.add_limits();
    clip.set_norm(limit.norm);
    clip.set_coefficient(limit.coefficient);
    clip.set_factor_mantissa(limit.factor.mantissa);
    clip.set_factor_exponent(limit.factor.exponent);
  }
}

std::optional<StepResult> Decode(const v1::StepResult& result) {
  const std::optional<Factor> factor = DecodeFactor(result);
  if (!factor) return std::nullopt;
  StepResult decoded{
      .norm = result.norm(),
      .maximum = result.maximum(),
      .coefficient = result.coefficient(),
      .clipped = result.clipped(),
      .finite = result.finite(),
      .nonfinite_ranks = {result.nonfinite_ranks().begin(), result.nonfinite_ranks().end()},
      .nonfinite_partition = result.nonfinite_partition(),
      .loss = result.loss(),
      .loss_sum = result.loss_sum(),
      .weight = result.weight(),
      .count = result.count(),
      .microbatches = result.microbatches(),
      .factor = *factor,
      .warning = result.warning(),
      .vetoed_by = {result.vetoed_by().begin(), result.vetoed_by().end()},
      .origin = result.has_origin() ? std::optional(Decode(result.origin())) : std::nullopt,
      .skipped = result.skipped()};
  for (const v1::StepResult::Term& term : result.terms()) {
    decoded.losses[term.name()] = term.loss();
    decoded.weights[term.name()] = term.weight();
  }
  for (const v1::StepResult::Clip& clip : result.limits()) {
    const std::optional<Factor> own = DecodeFactor(clip);
    if (!own) return std::nullopt;
    decoded.limits.push_back({"", clip.norm(), clip.coefficient(), *own});
  }
  return decoded;
}

void Encode(const ScopeRecord& record, v1::AgreeScope::Record& out) {
  out.set_kind(record.kind);
  out.set_group(record.group);
  out.set_needed(record.needed);
  out.mutable_inputs()->Assign(record.inputs.begin(), record.inputs.end());
}

ScopeRecord Decode(const v1::AgreeScope::Record& record) {
  return {record.kind(),
          record.group(),
          record.needed(),
          {record.inputs().begin(), record.inputs().end()}};
}

void SetFailure(v1::Contribution& contribution, ErrorKind kind, const std::string& reason,
                FailureSource source) {
  contribution.clear_tag();
  v1::Failure& failure = *contribution.mutable_failure();
  failure.set_kind(static_cast<v1::ErrorKind>(kind));
  failure.set_reason(Printable(reason, limits::kReasonBytes));
  failure.set_source(static_cast<v1::Failure::Source>(source));
}

bool SameRound(const v1::RoundId& a, const v1::RoundId& b) {
  return a.sequence() == b.sequence() && a.epoch() == b.epoch() && a.group() == b.group();
}

}  // namespace gradcoord::proto
