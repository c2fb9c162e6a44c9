#include "gradcoord/worker/balance.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <tuple>
#include <unordered_set>

#include "gradcoord/client/status.h"
#include "gradcoord/core/text.h"
#include "step/balance_account.h"
#include "step/binding.h"

namespace gradcoord {
namespace {

constexpr uint64_t kFullSteps = 3;
constexpr int kLongestDefaultPeriod = 8;
// By default a step checks about so many elements, if that period allows.
constexpr double kElementsAStep = 1 << 24;

// float32 gets 16 times its own, which costs nothing that matters.
double RoundingOf(DType dtype) {
  return dtype == DType::kBFloat16 ? 0x1p-8 : dtype == DType::kFloat16 ? 0x1p-11 : 0x1p-20;
}

// The kernels take positions in groups of 64, and a part of a group costs a pass of its own.
uint64_t SaltOf(std::string_view name) { return sketch::Mix(sketch::HashName(name)) << 6; }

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
      taken_(2 * shards.size()) {
  entries_.reserve(shards.size());
  double elements = 0;
  for (const Shard& shard : shards) {
    const Entry& entry = entries_.emplace_back(
        Entry{{}, shard, SaltOf(shard.name), sketch::BalanceSetOf(shard.name)});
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
  const bool is_due = IsDue(entry);
  if (is_due) {
    if (auto error = Project(2 * found->second, values, first, share))
      return refuse(error->message);
    ++entry.sums.terms;
  }
  if (kernels::IsOnGpu(values)) {
    if (entry.sums.queued == 0) entry.sums.queued = ++queued_;
    return absl::OkStatus();
  }
  // Finite squares clear the gradient. Others may have overflowed, or be an earlier gradient's.
  if (is_due && std::isfinite(entry.sums.produced.squares)) return absl::OkStatus();
  if (origin_search_->WantsGradients()) {
    if (auto error = backend_.Measure({&values, 1}, {&stats_, 1})) return refuse(error->message);
    if (!std::isfinite(stats_.maximum)) origin_search_->NoteGradient(name);
  }
  return absl::OkStatus();
}

void Balance::Skip() {
  const std::lock_guard lock(mutex_);
  skips_ = true;
}

void Balance::Clear() {
  ClearSums();
  origin_search_->Clear();
}

void Balance::ClearSums() {
  const std::lock_guard lock(mutex_);
  // A GPU that fails here fails the next step too.
  if (std::exchange(has_untaken_, false)) std::ignore = projections_.Take(taken_);
  for (Entry& entry : entries_) entry.sums = {};
  skips_ = false;
}

std::optional<Error> Balance::Close(std::span<const Gradient> gradients,
                                    const worker::Binding& binding, worker::BalanceAccount& account,
                                    Place place, std::optional<kernels::Fetch>* rest) {
  const std::lock_guard lock(mutex_);
  account.warns_ = check_ == BalanceCheck::kWarn;
  account.sets_ = skips_ ? 0 : DueSets();
  account.lines_.clear();
  const std::span<const int> shards = binding.shard_indices();
  for (size_t i = 0; i < shards.size() && !skips_; ++i) {
    const Entry& entry = entries_[shards[i]];
    if (!IsDue(entry)) continue;
    if (binding.orders()[i] != 0) {
      return Error{ErrorKind::kArgument, "the gradient of " + Quote(entry.shard.name) +
                                             " is not row-major, which the balance check needs"};
    }
    const int64_t first = entry.path.first.value_or(FlatFirst(entry.shard));
    const size_t slot = 2 * static_cast<size_t>(shards[i]) + 1;
    const auto add = [&](const TensorView& elements, int64_t offset) {
      return Project(slot, elements, first + offset, 1.0 / entry.shard.replicas);
    };
    if (auto error = worker::ForEachStretch(gradients[i], binding.owned()[i], add)) return error;
  }
  if (!std::exchange(has_untaken_, false) && account.sets_ == 0) return std::nullopt;
  auto error =
      rest != nullptr ? projections_.TakeQueued(place, taken_, *rest) : projections_.Take(taken_);
  if (error || skips_) return error;

  for (size_t i = 0; i < entries_.size(); ++i) {
    Entry& entry = entries_[i];
    if (!IsDue(entry)) continue;
    // A window may be finished again after an error, and then has all that it produced before.
    kernels::AddWeighted(taken_[2 * i], 1, entry.sums.produced);
    entry.sums.arrived = taken_[2 * i + 1];
    account.lines_.push_back({entry.sums, &entry, i});
  }
  return std::nullopt;
}

void Balance::AbandonQueued() {
  const std::lock_guard lock(mutex_);
  projections_.Abandon();
}

void Balance::Advance() {
  const std::lock_guard lock(mutex_);
  ++steps_;
  due_.reset();
}

void Balance::Correct(const StepResult* result) {
  if (result == nullptr || !result->finite || result->maximum == 0) --steps_;
  // On a GPU only a check finds the origin, so all are checked again.
  if (result != nullptr && result->origin && queued_ != 0) steps_ = 0;
}

// Periods divide each other, so a step checks on all ranks what the longest period has due.
uint32_t Balance::DueSets() const {
  if (check_ == BalanceCheck::kOff) return 0;
  if (due_) return *due_;
  const uint64_t steps = steps_;
  const int period = steps < kFullSteps ? 1 : period_.value_or(default_period_);
  due_ = 0;
  for (uint64_t set = steps % period; set < sketch::kBalanceSets; set += period) {
    *due_ |= uint32_t{1} << set;
  }
  return *due_;
}

bool Balance::IsDue(const Entry& entry) const {
  return (DueSets() >> entry.set & 1) != 0 && !entry.path.edited && !entry.shard.frozen;
}

std::optional<Error> Balance::Project(size_t slot, const TensorView& values, int64_t first,
                                      double weight) {
  Entry& entry = entries_[slot / 2];
  entry.sums.rounding =
      std::max({entry.sums.rounding, RoundingOf(values.dtype), RoundingOf(entry.path.narrowest)});
  // There each gradient costs the host a launch, however small it is.
  if (kernels::IsOnGpu(values)) default_period_ = kLongestDefaultPeriod;
  const uint64_t position = entry.salt + static_cast<uint64_t>(first);
  // What a CPU produces is summed where Add can see it at once.
  if (slot % 2 == 0 && !kernels::IsOnGpu(values)) {
    return backend_.Project(values, position, weight, &entry.sums.produced);
  }
  has_untaken_ = true;
  return projections_.Add(slot, values, position, weight);
}

}  // namespace gradcoord
