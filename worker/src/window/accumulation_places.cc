// The devices on which an accumulator keeps its sums.

#include <algorithm>
#include <map>
#include <utility>

#include "gradcoord/core/text.h"
#include "window/accumulation.h"

namespace gradcoord::worker {
namespace {

using Problem = std::optional<std::string>;

Place PlaceOf(const TensorView& view) {
  return view.device.type == DeviceType::kCpu ? Place{} : Place{view.device, view.stream};
}

void AddGpuPlaces(const TensorSet& set, std::vector<Place>& places) {
  for (const TensorView& view : set.owned()) {
    const auto is_its = [&](const Place& place) {
      return place.device == view.device && place.stream == view.stream;
    };
    if (view.device.type == DeviceType::kCuda && std::ranges::none_of(places, is_its)) {
      places.push_back(PlaceOf(view));
    }
  }
}

}  // namespace

// Makes every set anew, with the sums so far. If it fails, nothing has changed.
Problem Accumulation::PlaceSets(const Placer& place) {
  const std::vector<Shard>& inputs = binding_.shards();
  const DType dtype = options_.dtype;
  TensorSet sums;
  TensorSet staged;
  TensorSet reduced;
  Problem problem = sums.Allocate(staging() ? step_->shards() : inputs, dtype, place);
  if (!problem && staging()) problem = staged.Allocate(inputs, dtype, place);
  if (!problem && reduction_) problem = reduced.Allocate(step_->shards(), dtype, place);
  if (problem) return problem;

  std::vector<std::byte> copy;
  for (size_t i = 0; i < sums_.size(); ++i) {
    if (!sums_.present[i]) continue;
    std::span<const std::byte> bytes;
    std::optional<Error> error = sums_.Read(i, copy, bytes);
    if (!error) error = sums.Write(i, bytes);
    if (error) return error->message;
  }
  sums_ = std::move(sums);
  staged_ = std::move(staged);
  reduced_ = std::move(reduced);
  spare_ = {};
  options_.place = place;
  gpu_places_.clear();
  for (const TensorSet* set : {&sums_, &staged_, &reduced_}) AddGpuPlaces(*set, gpu_places_);
  return std::nullopt;
}

// After Bind's other checks, so that a refused microbatch settles nothing.
Problem Accumulation::MatchDevices() {
  bool moves = false;
  for (size_t i = 0; i < gradients_.size(); ++i) {
    const int index = input_index_[binding_.shard_indices()[i]];
    const Device given = gradients_[i].values.device;
    const Device kept = input_sums().owned()[index].device;
    if (given == kept) continue;
    if (!options_.follow_gradients || settled_[index]) {
      return "the gradient of " + Quote(gradients_[i].name) + " is on " + DeviceName(given) +
             ", and the accumulator keeps its sums on " + DeviceName(kept);
    }
    moves = true;
  }
  if (Problem problem = moves ? PlaceSets(FollowingPlacer()) : std::nullopt) return problem;
  for (const int shard : binding_.shard_indices()) settled_[input_index_[shard]] = true;
  return std::nullopt;
}

Accumulation::Placer Accumulation::FollowingPlacer() const {
  const TensorSet& sums = input_sums();
  // A tensor that is unused so far is most likely where the others are, and then never moves again.
  const bool is_first = std::ranges::find(settled_, true) == settled_.end();
  std::map<std::string, Place, std::less<>> places;
  for (size_t i = 0; i < sums.size(); ++i) {
    places[sums.name(i)] = PlaceOf(is_first ? gradients_[0].values : sums.owned()[i]);
  }
  for (const Gradient& gradient : gradients_) {
    places[std::string{gradient.name}] = PlaceOf(gradient.values);
  }
  // For a shard that has no input of its name.
  const Place usual = places[sums.name(0)];
  return [places = std::move(places), usual](std::string_view name) {
    const auto found = places.find(name);
    return found == places.end() ? usual : found->second;
  };
}

std::shared_ptr<void> Accumulation::Hold(const TensorView& view) const {
  for (const TensorSet* set : {&sums_, &staged_, &reduced_, &spare_}) {
    if (std::shared_ptr<void> memory = set->MemoryOf(view)) return memory;
  }
  return nullptr;
}

}  // namespace gradcoord::worker
