#pragma once

#include <exception>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "gradcoord/v1/saved.pb.h"
#include "gradcoord/worker/accumulator.h"
#include "gradcoord/worker/lone_step.h"
#include "gradcoord/worker/window_files.h"
#include "step/binding.h"
#include "step/layout_step.h"
#include "window/tensor_set.h"

namespace gradcoord::worker {

// The work of an Accumulator: adding a microbatch to the window, and finishing the window. Every
// list is sized at the start, so neither allocates. Its Accumulator owns it, and makes one call at
// a time.
class Accumulation {
 public:
  using Finished = absl::StatusOr<std::optional<WindowResult>>;

  // Either `layout_step`, or `alone` for an accumulator that is alone.
  struct Parts {
    AccumulatorOptions options;
    std::vector<Shard> inputs;
    std::shared_ptr<LayoutStep> layout_step;
    std::optional<TensorReduction> reduction;
    std::optional<LoneStep> alone;
  };

  static absl::StatusOr<Accumulator> Create(Parts parts);
  explicit Accumulation(Parts parts);

  absl::StatusOr<TermWeights> AnnounceWeights(const TermWeights& weights);
  Finished Step(std::span<const NamedTensor> gradients, const LossTotals& loss);
  absl::StatusOr<BackwardResult> BackwardSum(const LocalLoss& loss,
                                             absl::FunctionRef<BackwardSignature> backward);
  Finished Flush();
  void Reset();

  // In accumulation_file.cc.
  absl::Status Save(const std::filesystem::path& path);
  absl::Status Restore(const std::filesystem::path& path);

  const WindowTotals& totals() const { return totals_; }
  std::span<const Place> gpu_places() const { return gpu_places_; }
  std::shared_ptr<void> Hold(const TensorView& view) const;

  // Set while a backward is pending or running.
  bool busy = false;

  // Why no microbatch can be added now, or nothing.
  std::optional<std::string> CheckRoom(const LossTotals& loss) const;

  // The error of a call. When bound, it fails the window's round on every rank.
  absl::Status Refuse(const std::string& problem) const;
  // The same, for a failure of the caller's own function.
  absl::Status PassOn(const char* what, const absl::Status& status) const;

 private:
  static constexpr char kBusy[] = "a backward_sum is still in progress";

  // Runs the caller's function. If it throws, the other ranks are told before the exception goes
  // on.
  template <typename Function>
  auto Guard(const char* what, const Function& function) const {
    try {
      return function();
    } catch (const std::exception& error) {
      PassOn(what, absl::UnknownError(error.what())).IgnoreError();
      throw;
    }
  }

  kernels::Backend& backend() { return step_ ? step_->backend() : *alone_->backend_; }
  bool staging() const { return reduction_ && !reduction_->sync_on_last; }
  bool unreduced() const { return reduction_ && reduction_->sync_on_last; }
  v1::SavedWindow Form() const;
  int64_t Moment(uint64_t saves) const;
  std::optional<std::string> Bind(std::span<const NamedTensor> gradients);

  // In accumulation_places.cc.
  using Placer = std::function<Place(std::string_view)>;
  std::optional<std::string> PlaceSets(const Placer& place);
  std::optional<std::string> MatchDevices();
  Placer FollowingPlacer() const;
  const TensorSet& input_sums() const { return staging() ? staged_ : sums_; }

  absl::Status AddInto(TensorSet& set);
  absl::Status AddReduced();
  absl::Status ZeroNamed();
  absl::Status ZeroAbsent(const TensorSet& set);
  absl::Status MatchGroups();
  double Seed() const;
  void MakeBalance();
  Balance* balance() const;  // The caller's, or else the reduction's, or null.
  absl::Status AddToBalance(const TensorSet& local);
  absl::Status Reduce(const TensorSet& local, TensorSet& shards);
  Finished Count(const LossTotals& loss);
  Finished Finish();

  AccumulatorOptions options_;
  std::shared_ptr<LayoutStep> step_;
  std::optional<TensorReduction> reduction_;
  std::optional<LoneStep> alone_;

  std::unique_ptr<Balance> reductions_balance_;
  std::unordered_map<std::string_view, int64_t> input_firsts_;  // Their positions in that.

  Binding binding_;               // Of a microbatch's tensors.
  std::vector<int> input_index_;  // From the binding's shards to those that are not frozen.
  // The window, and so all that is saved.
  TensorSet sums_;
  WindowTotals totals_;
  std::optional<Announcement> announced_;  // While it has this, it cannot be saved.

  WindowFiles files_{kAccumulatorWindow};
  int64_t updates_at_save_ = 0;
  std::map<std::filesystem::path, uint64_t> saves_;  // Since the last update.
  uint64_t restores_ = 0;

  TensorSet staged_;   // A microbatch in the accumulator's type, when each is reduced.
  TensorSet reduced_;  // What the reduction writes, so that a failure spoils no sum.
  TensorSet spare_;  // Its stand-in for an empty window. Kept, as a caller's views may outlive it.
  std::vector<bool> settled_;  // The inputs that have had a gradient, and so move no more.
  std::vector<Place> gpu_places_;

  std::vector<Gradient> gradients_;
  std::vector<std::string_view> absent_;
  std::vector<kernels::AddTask> add_tasks_;
  std::vector<kernels::ScaleTask> scale_tasks_;
  std::vector<NamedTensor> results_;
};

}  // namespace gradcoord::worker
