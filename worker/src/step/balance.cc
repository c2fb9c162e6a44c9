#include "gradcoord/worker/balance.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <set>
#include <tuple>
#include <unordered_set>

#include "gradcoord/client/status.h"
#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "gradcoord/v1/round.pb.h"
#include "gradcoord/worker/layout.h"
#include "step/binding.h"

namespace gradcoord {
namespace {

constexpr uint64_t kFullSteps = 3;
constexpr int kLongestDefaultPeriod = 8;
// By default a step checks about so many elements, if that period allows.
constexpr double kElementsAStep = 1 << 24;

constexpr uint32_t kAllSets = ~uint32_t{0};

// float32 gets 16 times its own, which costs nothing that matters.
double RoundingOf(DType dtype) {
  return dtype == DType::kBFloat16 ? 0x1p-8 : dtype == DType::kFloat16 ? 0x1p-11 : 0x1p-20;
}

}  // namespace

std::optional<std::string> Balance::Check(std::span<const Shard> shards,
                                          const BalanceOptions& options) {
  const int period = options.period.value_or(1);
  if (period < 1 || sketch::kBalanceSets % period != 0) {
    return "the balance's period is " + std::to_string(period) +
           "; it must be 1, 2, 4, 8, 16 or 32";
  }
  std::unordered_set<std::string_view> names;
  std::set<std::string_view> unplaced;
  for (const Shard& shard : shards) {
    names.insert(shard.name);
    if (shard.elements && shard.shard_world > 1 && !shard.frozen) unplaced.insert(shard.name);
  }
  for (const GradientPath& path : options.paths) {
    if (names.erase(path.name) == 0) {
      return "the balance has a path for " + Quote(path.name) + " twice, or it is not declared";
    }
    if (!(path.caller_sums >= 1 && path.caller_may_sum >= 1) || path.first.value_or(0) < 0) {
      return "the path of " + Quote(path.name) + " has a negative position, or a sum below 1";
    }
    if (path.first || path.edited) unplaced.erase(path.name);
  }
  if (unplaced.empty()) return std::nullopt;
  return Quote(*unplaced.begin()) +
         " is declared with `elements`, so the balance needs `first`: the position of this shard's "
         "first element";
}

Balance::Balance(std::span<const Shard> shards, const BalanceOptions& options, int threads,
                 std::shared_ptr<OriginSearch> origin_search)
    : check_(options.check),
      period_(options.period),
      origin_search_(std::move(origin_search)),
      backend_(threads),
      projections_(backend_, 2 * shards.size()),
      taken_(2 * shards.size()),
      due_(check_ == BalanceCheck::kOff ? 0 : kAllSets) {
  entries_.reserve(shards.size());
  double elements = 0;
  for (const Shard& shard : shards) {
    const Entry& entry = entries_.emplace_back(Entry{
        {}, shard, sketch::Mix(sketch::HashName(shard.name)), sketch::BalanceSetOf(shard.name)});
    by_name_.emplace(entry.shard.name, by_name_.size());
    elements += shard.frozen ? 0 : static_cast<double>(TotalElements(shard));
  }
  while (default_period_ < kLongestDefaultPeriod && elements > default_period_ * kElementsAStep) {
    default_period_ *= 2;
  }
  for (const GradientPath& path : options.paths) entries_[by_name_.at(path.name)].path = path;
}

std::vector<std::string> Balance::Due() const {
  const std::lock_guard lock(mutex_);
  std::vector<std::string> names;
  for (const Entry& entry : entries_) {
    if (IsDue(entry)) names.push_back(entry.shard.name);
  }
  return names;
}

absl::Status Balance::Add(std::string_view name, const TensorView& values, int64_t first,
                          double share) {
  const auto refuse = [&](const std::string& problem) {
    return ToStatus({ErrorKind::kArgument,
                     "cannot add the gradient of " + Quote(name) + " to the balance: " + problem});
  };
  const auto found = by_name_.find(name);
  if (found == by_name_.end()) return refuse("this rank did not declare it");
  Entry& entry = entries_[found->second];
  if (first < 0 || values.size > std::max<int64_t>(TotalElements(entry.shard) - first, 0)) {
    return refuse("its elements lie outside the partition");
  }
  if (!(share > 0 && std::isfinite(share))) return refuse("its share must be finite and positive");
  const std::lock_guard lock(mutex_);
  if (kernels::IsOnGpu(values)) {
    if (entry.queued == 0) entry.queued = ++queued_;
  } else if (origin_search_->WantsGradients()) {
    if (auto error = backend_.Measure({&values, 1}, {&stats_, 1})) return refuse(error->message);
    if (!std::isfinite(stats_.maximum)) origin_search_->NoteGradient(name);
  }
  if (!IsDue(entry)) return absl::OkStatus();
  if (auto error = Project(2 * found->second, values, first, share)) return refuse(error->message);
  ++entry.terms;
  return absl::OkStatus();
}

void Balance::Skip() {
  const std::lock_guard lock(mutex_);
  skips_ = true;
}

void Balance::Clear() {
  const std::lock_guard lock(mutex_);
  // A GPU that fails here fails the next step too.
  if (std::exchange(has_untaken_, false)) std::ignore = projections_.Take(taken_);
  for (Entry& entry : entries_) {
    entry.terms = entry.queued = 0;
    entry.rounding = 0;
    entry.produced = {};
  }
  skips_ = false;
  origin_search_->Clear();
}

std::optional<Error> Balance::Summarise(std::span<const Gradient> gradients,
                                        std::span<const int> shards,
                                        std::span<const TensorView> owned, v1::Balance& balance) {
  const std::lock_guard lock(mutex_);
  balance.set_warn(check_ == BalanceCheck::kWarn);
  if (skips_ || due_ == 0) return std::nullopt;
  for (size_t i = 0; i < shards.size(); ++i) {
    const Entry& entry = entries_[shards[i]];
    if (!IsDue(entry)) continue;
    if (gradients[i].order != 0) {
      return Error{ErrorKind::kArgument, "the gradient of " + Quote(entry.shard.name) +
                                             " is not row-major, which the balance check needs"};
    }
    const int64_t first = entry.path.first.value_or(FlatFirst(entry.shard));
    const size_t slot = 2 * static_cast<size_t>(shards[i]) + 1;
    const auto add = [&](const TensorView& elements, int64_t offset) {
      return Project(slot, elements, first + offset, 1.0 / entry.shard.replicas);
    };
    if (auto error = worker::ForEachStretch(gradients[i], owned[i], add)) return error;
  }
  has_untaken_ = false;
  if (auto error = projections_.Take(taken_)) return error;

  std::array<v1::Balance::Total*, sketch::kBalanceSets> totals{};
  for (size_t i = 0; i < entries_.size(); ++i) {
    Entry& entry = entries_[i];
    if (!IsDue(entry)) continue;
    // A window may be finished again after an error, and then has all that it produced before.
    entry.produced.sums = sketch::Plus(entry.produced.sums, 1, taken_[2 * i].sums);
    entry.produced.squares += taken_[2 * i].squares;
    entry.arrived = taken_[2 * i + 1];
    balance.set_terms(std::max(balance.terms(), entry.terms));
    if (entry.produced.squares == 0 && entry.arrived.squares == 0) continue;
    v1::Balance::Total*& total = totals[entry.set];
    if (total == nullptr) {
      (total = balance.add_totals())->set_set(entry.set);
      total->mutable_gap()->Resize(sketch::kBuckets, 0);
    }
    const auto size = static_cast<double>(TotalElements(entry.shard));
    total->set_variance(total->variance() + Variance(entry) / size);
    if (IsUntouched(entry)) continue;
    const auto gap = sketch::Plus(entry.arrived.sums, -entry.path.caller_sums, entry.produced.sums);
    for (int b = 0; b < sketch::kBuckets; ++b) {
      total->set_gap(b, total->gap(b) + gap[b] / std::sqrt(size));
    }
  }
  balance.set_sets(due_);
  FindOriginOnGpu();
  return std::nullopt;
}

void Balance::Itemise(v1::ShardSums& sums) const {
  const std::lock_guard lock(mutex_);
  for (const Entry& entry : entries_) {
    if (skips_ || !IsDue(entry)) continue;
    const auto produced = sketch::Plus({}, entry.path.caller_sums, entry.produced.sums);
    v1::PartitionBalance& part = *sums.add_balances();
    part.set_name(entry.shard.name);
    part.mutable_produced()->Assign(produced.begin(), produced.end());
    part.mutable_arrived()->Assign(entry.arrived.sums.begin(), entry.arrived.sums.end());
    part.set_variance(Variance(entry));
    part.set_other_ratio(std::max(entry.path.caller_may_sum / entry.path.caller_sums, 1.0));
    part.set_untouched(IsUntouched(entry));
  }
  constexpr size_t kEnvelopeBytes = 16;
  if (sums.ByteSizeLong() + kEnvelopeBytes <= limits::kRequestBytes) return;
  sums.clear_balances();
  sums.set_balances_left_out(true);
}

// Periods divide each other, so a step checks on all ranks what the longest period has due.
void Balance::Advance() {
  const std::lock_guard lock(mutex_);
  if (++steps_ < kFullSteps || check_ == BalanceCheck::kOff) return;
  const int period = period_.value_or(default_period_);
  due_ = 0;
  for (uint64_t set = steps_ % period; set < sketch::kBalanceSets; set += period) {
    due_ |= uint32_t{1} << set;
  }
}

void Balance::CheckAllAgain() {
  const std::lock_guard lock(mutex_);
  if (queued_ == 0 || check_ == BalanceCheck::kOff) return;
  steps_ = 0;
  due_ = kAllSets;
}

// A GPU's sums are read once a step, so they do not tell the microbatch.
void Balance::FindOriginOnGpu() const {
  const Entry* first = nullptr;
  for (const Entry& entry : entries_) {
    if (entry.queued == 0 || std::isfinite(entry.produced.squares)) continue;
    if (first == nullptr || entry.queued < first->queued) first = &entry;
  }
  if (first != nullptr) origin_search_->NoteGradientOfWindow(first->shard.name);
}

bool Balance::IsDue(const Entry& entry) const {
  return (due_ >> entry.set & 1) != 0 && !entry.path.edited && !entry.shard.frozen;
}

std::optional<Error> Balance::Project(size_t slot, const TensorView& values, int64_t first,
                                      double weight) {
  Entry& entry = entries_[slot / 2];
  entry.rounding =
      std::max({entry.rounding, RoundingOf(values.dtype), RoundingOf(entry.path.narrowest)});
  // There each gradient costs the host a launch, however small it is.
  if (kernels::IsOnGpu(values)) default_period_ = kLongestDefaultPeriod;
  has_untaken_ = true;
  return projections_.Add(slot, values, entry.salt + static_cast<uint64_t>(first), weight);
}

double Balance::Variance(const Entry& entry) {
  const double squares = entry.path.caller_sums * entry.produced.squares + entry.arrived.squares;
  // A value that is too small for float16 can lose this much, whatever its size.
  const double underflow = entry.path.narrowest == DType::kFloat16 ? 0x1p-25 : 0;
  return entry.rounding * entry.rounding * squares +
         underflow * underflow * static_cast<double>(TotalElements(entry.shard));
}

bool Balance::IsUntouched(const Entry& entry) {
  const double gap = sketch::Norm(sketch::Plus(entry.arrived.sums, -1, entry.produced.sums));
  // Both sides are one copy's share of the gradient, and the variance is that of the whole.
  const double variance = Variance(entry) / (entry.path.caller_sums * entry.shard.replicas);
  return entry.path.caller_sums > 1 &&
         gap <= sketch::RoundingAllowance(static_cast<double>(entry.terms + 1), variance);
}

}  // namespace gradcoord
