#include "gradcoord/worker/origin_search.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "gradcoord/proto/convert.h"

namespace gradcoord {

void OriginSearch::Enter(int64_t microbatch, int stage, int stages) {
  const std::lock_guard lock(mutex_);
  microbatch_ = microbatch;
  stages_ = std::max(stages, 0);
  stage_ = std::clamp(stage, 0, stages_);
}

void OriginSearch::NoteActivations(int64_t microbatch, int stage) {
  const std::lock_guard lock(mutex_);
  KeepEarlier(forward_, {static_cast<uint32_t>(stage), microbatch, Origin::Place::kActivations});
}

void OriginSearch::NoteLoss(int64_t microbatch) {
  const std::lock_guard lock(mutex_);
  KeepEarlier(forward_, {static_cast<uint32_t>(stages_), microbatch, Origin::Place::kLoss});
}

void OriginSearch::NoteGradient(std::string_view partition) {
  const std::lock_guard lock(mutex_);
  KeepEarlier(backward_,
              {BackwardDepth(), microbatch_, Origin::Place::kGradient, std::string(partition)});
}

void OriginSearch::NoteGradientOfWindow(std::string_view partition) {
  const std::lock_guard lock(mutex_);
  const std::optional<int64_t> only = microbatch_ == 0 ? microbatch_ : std::nullopt;
  KeepEarlier(backward_, {BackwardDepth(), only, Origin::Place::kGradient, std::string(partition)});
}

bool OriginSearch::WantsGradients() const {
  const std::lock_guard lock(mutex_);
  return !backward_ || BackwardDepth() < backward_->depth;
}

void OriginSearch::Summarise(v1::Step& step) const {
  const std::lock_guard lock(mutex_);
  std::optional<Finding> first = forward_;
  if (backward_) KeepEarlier(first, *backward_);
  if (!first) return;
  if (backward_ && (!backward_->microbatch || backward_->microbatch == first->microbatch)) {
    first->partition = backward_->partition;
  }
  proto::Encode(Origin{{}, first->microbatch, first->partition, first->place},
                *step.mutable_origin());
  step.mutable_origin()->set_depth(first->depth);
}

void OriginSearch::CopyTo(OriginSearch& other) const {
  const std::lock_guard lock(mutex_);
  std::tie(other.microbatch_, other.stage_, other.stages_, other.forward_, other.backward_) =
      std::tie(microbatch_, stage_, stages_, forward_, backward_);
}

void OriginSearch::Clear() {
  const std::lock_guard lock(mutex_);
  microbatch_.reset();
  forward_.reset();
  backward_.reset();
}

void OriginSearch::KeepEarlier(std::optional<Finding>& kept, Finding found) {
  const auto order = [](const Finding& each) {
    return std::tuple(each.depth, each.microbatch.value_or(INT64_MAX));
  };
  if (!kept || order(found) < order(*kept)) kept = std::move(found);
}

}  // namespace gradcoord
