#include "gradcoord/proto/convert.h"

#include <cmath>

#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"

namespace gradcoord::proto {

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
}

StepSettings Decode(const v1::StepSettings& settings) {
  return {.max_norm = settings.has_max_norm() ? std::optional(settings.max_norm()) : std::nullopt,
          .epsilon = settings.epsilon(),
          .loss_scale = settings.loss_scale(),
          .loss_replicas = settings.loss_replicas(),
          .step = settings.has_step() ? std::optional(settings.step()) : std::nullopt,
          .replica_check = static_cast<ReplicaCheck>(settings.replica_check()),
          .replica_tolerance = settings.replica_tolerance(),
          .divisor = settings.has_divisor() ? std::optional(settings.divisor()) : std::nullopt};
}

void Encode(const LossTotals& loss, v1::Loss& out) {
  Encode(loss.sum.finite, *out.mutable_sum());
  out.set_nonfinite(loss.sum.nonfinite);
  Encode(loss.weight, *out.mutable_weight());
  out.set_count(static_cast<int64_t>(loss.count));
  out.set_microbatches(static_cast<int64_t>(loss.microbatches));
}

std::optional<std::string> AddTo(const v1::Loss& loss, LossTotals& totals) {
  if (loss.weight().negative()) return "its weight is negative";
  if (loss.count() < 0 || loss.microbatches() < 0) return "its count is negative";
  if (!AddTo(loss.sum(), totals.sum.finite) || !AddTo(loss.weight(), totals.weight)) {
    return "its loss or weight is outside the range of an exact sum";
  }
  if (!std::isfinite(loss.nonfinite())) totals.sum.Add(loss.nonfinite());
  totals.count += loss.count();
  totals.microbatches += loss.microbatches();
  return std::nullopt;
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
}

std::optional<StepResult> Decode(const v1::StepResult& result) {
  const Factor factor{result.factor_mantissa(), result.factor_exponent()};
  const bool normal = factor.mantissa >= 1 && factor.mantissa < 2 &&
                      factor.exponent >= -Factor::kMaxExponent &&
                      factor.exponent <= Factor::kMaxExponent;
  if (!normal && factor != Factor{0, 0}) return std::nullopt;
  return StepResult{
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
      .factor = factor,
      .warning = result.warning(),
      .vetoed_by = {result.vetoed_by().begin(), result.vetoed_by().end()},
      .origin = result.has_origin() ? std::optional(Decode(result.origin())) : std::nullopt};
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
