#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "absl/status/status.h"
#include "gradcoord/core/shard.h"
#include "gradcoord/core/sketch.h"
#include "gradcoord/core/step.h"
#include "gradcoord/kernels/backends.h"
#include "gradcoord/kernels/projections.h"
#include "gradcoord/worker/origin_search.h"

namespace gradcoord {

namespace worker {
class BalanceAccount;
class Binding;
class LayoutStep;
}  // namespace worker

struct Gradient;

// How one shard's gradient gets from backward to the step, where the defaults do not hold.
struct GradientPath {
  std::string name;
  bool edited = false;  // The caller changes it on purpose. All its holders must say so.
  // The position of the shard's first element in the tensor that backward produces. By default,
  // that of the flat rule. A shard that is declared with `elements` needs it.
  std::optional<int64_t> first;
  DType narrowest = DType::kFloat32;  // Of the types in which the engine adds or sends it.
  // For copies that no known engine sums: over how many the caller does, or else may. It is also
  // enough that no copy has changed since backward, which may have summed them itself.
  double caller_sums = 1;
  double caller_may_sum = 1;
};

struct BalanceOptions {
  BalanceCheck check = BalanceCheck::kError;
  // After the first three steps, each shard is checked in one step of so many: 1, 2, 4, 8, 16
  // or 32. By default it grows with the model from 1 to 8, and is 8 on a GPU. The ranks' largest
  // holds.
  std::optional<int> period;
  std::vector<GradientPath> paths;
};

// One rank's account of the gradients that its backward passes have produced since the last step.
// That step fails with a BalanceError unless, over all ranks, they are the gradients that it finds.
// A Layout or an Accumulator shares it with the caller. Any thread may call it.
//
// Each gradient is projected onto 16 signed sums as it is produced, and each shard as the step
// finds it. A projection is linear, so the totals must be equal however the gradients were sharded
// and summed. Partitions fall into 32 sets by their names, and a rank sends one difference for each
// set that is due. A step that fails or is not finite keeps its turn. Its gradients must be
// row-major.
//
// For m microbatches on each of r ranks, rounding may explain about 5 * sqrt(m + r) * u of a
// gradient's norm, plus 1e-6 of the global norm. u is 2^-8 in bfloat16 or if the caller sums, 2^-11
// in float16, and otherwise 2^-20.
class Balance {
 public:
  // Why these cannot be its options, or nothing.
  static std::optional<std::string> Check(std::span<const Shard> shards,
                                          const BalanceOptions& options);
  Balance(std::span<const Shard> shards, const BalanceOptions& options, int threads,
          std::shared_ptr<OriginSearch> origin_search = std::make_shared<OriginSearch>());

  // The shards that the coming step checks. Of the others, Add only looks for NaN and
  // infinity, and that only on a CPU.
  std::vector<std::string> Due() const;

  // Notes a gradient before any engine has seen it: elements of the partition from `first` on.
  // `share` is the part of one complete copy that it ends in; so 1/2 if two ranks produce the same
  // gradient and nothing sums them. On a GPU this only queues a kernel.
  absl::Status Add(std::string_view name, const TensorView& values, int64_t first = 0,
                   double share = 1);

  // The coming step is not checked, on any rank: as when some of its gradients come from a file.
  void Skip();

  // Forgets what was added, and any Skip. A Layout's step does this, whatever comes of it.
  void Clear();
  // The same, but what the search for an origin has found stays: for gradients that are added anew.
  void ClearSums();

 private:
  friend class worker::BalanceAccount;
  friend class worker::LayoutStep;

  // Of the coming step.
  struct Sums {
    uint64_t terms = 0;
    double rounding = 0;  // The relative error of the narrowest type so far.
    uint64_t queued = 0;  // The place of its first gradient among those on a GPU, from 1.
    sketch::Projection produced;
    sketch::Projection arrived;
  };

  struct Entry {
    GradientPath path;
    Shard shard;
    uint64_t salt;  // Added to positions, so that each partition has signs of its own.
    int set;
    Sums sums;  // All that changes.
  };

  // The step's calls, in order. Close projects the gradients that the step has found, and fills the
  // account. With `rest` it does not wait, as Projections::TakeQueued.
  std::optional<Error> Close(std::span<const Gradient> gradients, const worker::Binding& binding,
                             worker::BalanceAccount& account, Place place = {},
                             std::optional<kernels::Fetch>* rest = nullptr);
  void AbandonQueued();
  // Goes on to the next step's shards. Correct takes that back unless the step had gradients to
  // judge, and passed. `result` is null after an error. It takes no lock, so a Relay may call it.
  void Advance();
  void Correct(const StepResult* result);

  uint32_t DueSets() const;
  bool IsDue(const Entry& entry) const;
  std::optional<Error> Project(size_t slot, const TensorView& values, int64_t first, double weight);

  const BalanceCheck check_;
  const std::optional<int> period_;
  std::vector<Entry> entries_;  // One for each shard.
  std::unordered_map<std::string_view, size_t> by_name_;
  const std::shared_ptr<OriginSearch> origin_search_;
  int default_period_ = 1;

  mutable std::mutex mutex_;  // For the rest, and the entries' sums.
  kernels::Backends backend_;
  kernels::Projections projections_;  // Slot 2 * i is what entry i produced, and the next arrived.
  std::vector<sketch::Projection> taken_;
  kernels::TensorStats stats_;
  std::atomic<uint64_t> queued_ = 0;
  bool has_untaken_ = false;
  std::atomic<uint64_t> steps_ = 0;
  mutable std::optional<uint32_t> due_;  // A bit for each set. Its first use in a window fixes it.
  bool skips_ = false;
};

}  // namespace gradcoord
