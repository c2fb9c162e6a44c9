#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "gradcoord/core/exact_sum.h"
#include "gradcoord/core/factor.h"
#include "gradcoord/core/spikes.h"

namespace gradcoord {

// What a step does when copies of a partition differ.
enum class ReplicaCheck { kError = 0, kWarn = 1, kOff = 2 };

// And when gradients are not what backward produced.
using BalanceCheck = ReplicaCheck;

// The partitions whose names match any of some patterns, for StepResult::norms. A pattern is in the
// shell's style, with *, ? and [a-z], and must match a whole name on some rank. Groups may overlap.
struct NormGroup {
  std::string name;
  std::vector<std::string> patterns;

  bool operator==(const NormGroup&) const = default;
};

// The partitions that match one such pattern, which are clipped together by their own norm. A
// partition must not match two.
struct GroupLimit {
  std::string pattern;
  std::optional<double> max_norm;  // None leaves them unclipped.

  bool operator==(const GroupLimit&) const = default;
};

// A step's settings. They must be equal on all ranks.
struct StepSettings {
  std::optional<double> max_norm = 1.0;  // None turns clipping off.
  double epsilon = 1e-6;
  double loss_scale = 1;        // Gradients are divided by it; the loss is passed unscaled.
  int loss_replicas = 1;        // How many ranks report the same loss.
  std::optional<int64_t> step;  // If given, ranks that disagree on it are caught.
  ReplicaCheck replica_check = ReplicaCheck::kError;
  double replica_tolerance = 1e-2;  // For the distance, as a share of the larger norm.
  std::optional<int64_t> divisor;   // If given, gradients are divided by it and not by the weight.

  // A layout's first step with new patterns takes one more round, in which the ranks match them.
  std::vector<NormGroup> norms;     // At most 32,768.
  bool norms_by_partition = false;  // In place of those, a group for each partition of any rank.
  // At most 4,096. With any, `max_norm` is the limit of the remaining partitions' own norm, and
  // the step must write every gradient, as no one factor serves them all.
  std::vector<GroupLimit> limits;

  std::optional<SkipSpikes> skip;  // Judges the norm of all partitions together.

  bool operator==(const StepSettings&) const = default;
};

// Why the settings are wrong, or nothing.
std::optional<std::string> CheckSettings(const StepSettings& settings);

// Why a loss cannot have this weight and count, or nothing.
std::optional<std::string> CheckLoss(double weight, int64_t count);

// The weight of each term of a loss, by name; at most 64. A loss that has no terms has the name "".
using TermWeights = std::map<std::string, double>;

// Why a rank cannot announce these, or nothing.
std::optional<std::string> CheckWeights(const TermWeights& weights);

// A loss before it is divided, from one rank or from many.
struct LossTotals {
  struct Term {
    FloatSum sum;
    ExactSum weight;
  };

  FloatSum sum;
  ExactSum weight;
  Int128 count = 0;
  Int128 microbatches = 0;  // An accumulator counts these.
  std::map<std::string, Term>
      terms;  // If there are any, the sum and weight above are their totals.

  // `added_weight` and `added_count` have passed CheckLoss.
  void Add(double loss_sum, double added_weight, int64_t added_count);
  // The same for a term, or with "" for a loss that has none. At weight 0 the sum is left out.
  void AddTerm(const std::string& term, double loss_sum, double added_weight, int64_t added_count);
  void Add(const LossTotals& other);
  void Clear() { *this = {}; }
};

// Why one rank cannot report these totals, or nothing.
std::optional<std::string> CheckLoss(const LossTotals& totals);

// Why the totals cannot be divided among `loss_replicas`, or nothing.
std::optional<std::string> CheckTotals(const LossTotals& totals, int loss_replicas);

// What the read pass found, on one rank or on many.
struct GradientTotals {
  std::vector<CopiedSum> squares;  // One sum of squares for each replica count.
  double maximum = 0;              // NaN or infinity if any element is.

  // The sum for shards with this many replicas, added if it is new.
  ExactSum& SquaresFor(uint32_t replicas);
};

// The same for each group of partitions: first those of the norms, then those of the limits.
struct GroupTotals {
  std::vector<GradientTotals> groups;
  std::vector<double> limits;  // 0 for none. The last is that of the remaining partitions.
};

// How the partitions under one limit were clipped. The fields are as in StepResult.
struct GroupClip {
  std::string pattern;  // "*" for the remaining partitions.
  double norm = 0;
  double coefficient = 1;
  Factor factor;
};

// Where a step's NaN or infinity first appeared, before any sum spread it.
struct Origin {
  // With kAfterSum no rank saw it sooner, so `ranks` hold it and need not have made it.
  enum class Place { kAfterSum = 0, kActivations = 1, kLoss = 2, kGradient = 3 };

  std::vector<int> ranks;  // The job's, ascending. The rest is of the one that met it earliest.
  std::optional<int64_t> microbatch;  // From 0, in that rank's window.
  std::string parameter;              // The first partition to whose gradient backward brought it.
  Place place = Place::kAfterSum;
};

// A step's outcome, the same on every rank.
//
// The norm and each scaled element are within 2 ulp of their true values, even if the factor lies
// outside their type. A total weight of 0 gives loss 0 and, unless there is a divisor, zero
// gradients.
struct StepResult {
  double norm = 0;         // Of the unscaled, normalised gradient, before clipping.
  double maximum = 0;      // The largest absolute value, as stored.
  double coefficient = 1;  // min(1, max_norm / (norm + epsilon)), or the least of the `limits`'.
  bool clipped = false;
  bool finite = true;                // If false, no gradient was written.
  std::vector<int> nonfinite_ranks;  // The job's ranks that hold NaN or infinity, ascending,
  std::string nonfinite_partition;   // and a partition of the first that does.
  double loss = 0;
  double loss_sum = 0;
  double weight = 0;
  int64_t count = 0;
  int64_t microbatches = 0;      // In an accumulator's window, over all ranks.
  Factor factor;                 // coefficient / (weight * loss_scale)
  std::string warning;           // Of a check that only warns.
  std::vector<int> vetoed_by;    // Ranks, ascending. If there are any, `finite` is false.
  std::optional<Origin> origin;  // If the loss or a gradient is not finite.

  // It is a spike. Its factors and coefficients are 0, so it leaves zero gradients.
  bool skipped = false;
  // Each term over its own weight, or 0 if it has none, and that weight. `loss` is then the sum of
  // these losses, while `loss_sum` and `weight` are plain totals over the terms.
  std::map<std::string, double> losses;
  TermWeights weights;
  // As `norm`, by group or partition. Only a group that holds NaN or infinity has such a norm.
  std::map<std::string, double> norms;
  // One for each of the settings' limits, then one for the rest, whose factor is also `factor`.
  std::vector<GroupClip> limits;

  bool ok() const { return finite && !skipped; }  // Whether to update the parameters.
};

// Rounds the totals into a result. With no `loss` the gradients are not divided by a weight.
// The settings have passed CheckSettings, and the loss CheckTotals.
StepResult ResolveStep(const GradientTotals& gradients, const LossTotals* loss,
                       const StepSettings& settings);

// Then this fills in the result's limits, without their patterns, and returns the groups' norms.
std::vector<double> ResolveGroups(const GroupTotals& totals, const LossTotals* loss,
                                  const StepSettings& settings, StepResult& result);

// And last, this skips the step if it is a spike, and adds it to the history.
void ResolveSpike(const SkipSpikes& rule, SpikeHistory& history, StepResult& result);

}  // namespace gradcoord
