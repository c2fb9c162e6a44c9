#pragma once

#include <optional>
#include <string>

#include "gradcoord/core/arguments.h"
#include "gradcoord/core/error.h"
#include "gradcoord/core/exact_sum.h"
#include "gradcoord/core/shard.h"
#include "gradcoord/core/step.h"
#include "gradcoord/v1/round.pb.h"

// Between core's values and their messages. Those that can fail take untrusted input.
namespace gradcoord::proto {

// The message is made printable, and cut to limits::kErrorBytes.
void Encode(const Error& error, v1::Error& out);
Error Decode(const v1::Error& error);

void Encode(const ExactSum& sum, v1::ExactSum& out);
// Returns false, and adds nothing, if `sum` is out of range.
[[nodiscard]] bool AddTo(const v1::ExactSum& sum, ExactSum& total);

void Encode(const Shard& shard, v1::Shard& out);
Shard Decode(const v1::Shard& shard);

// Without the norms and limits by group, which a GroupSums stands for.
void Encode(const StepSettings& settings, v1::StepSettings& out);
StepSettings Decode(const v1::StepSettings& settings);

// `loss` has passed CheckLoss.
void Encode(const LossTotals& loss, v1::Loss& out);
// Says why `loss` is malformed, in which case `totals` may hold part of it.
[[nodiscard]] std::optional<std::string> AddTo(const v1::Loss& loss, LossTotals& totals);

void Encode(const TermWeights& weights, v1::Weights& out);
// Says why `weights` is malformed, or sets `out`.
[[nodiscard]] std::optional<std::string> Decode(const v1::Weights& weights, TermWeights& out);

// Why the counts or the limits of `groups` are wrong, or nothing.
std::optional<std::string> CheckGroupSums(const v1::GroupSums& groups);
// Totals of zero, for `groups` that have passed that check.
GroupTotals EmptyTotals(const v1::GroupSums& groups);
// Adds `sum` to its group's `totals`, or returns false if it is out of range.
[[nodiscard]] bool AddTo(const v1::GroupSums::Sum& sum, GradientTotals& totals);

void Encode(const SpikeHistory& history, v1::SpikeHistory& out);
SpikeHistory Decode(const v1::SpikeHistory& history);  // It has yet to pass CheckHistory.

void Encode(const Origin& origin, v1::Origin& out);
Origin Decode(const v1::Origin& origin);

// Without the names of groups, and so without `norms`.
void Encode(const StepResult& result, v1::StepResult& out);
// Nothing if a factor is malformed.
std::optional<StepResult> Decode(const v1::StepResult& result);

void Encode(const ScopeRecord& record, v1::AgreeScope::Record& out);
ScopeRecord Decode(const v1::AgreeScope::Record& record);

// Makes `contribution` one that fails its round for every member.
void SetFailure(v1::Contribution& contribution, ErrorKind kind, const std::string& reason,
                FailureSource source = FailureSource::kOwn);

bool SameRound(const v1::RoundId& a, const v1::RoundId& b);

}  // namespace gradcoord::proto
