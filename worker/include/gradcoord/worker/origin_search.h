#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "gradcoord/core/step.h"

namespace gradcoord {

namespace v1 {
class Step;
}  // namespace v1

// The first NaN or infinity that this rank has met since the last step, before any sum could spread
// it. A Layout shares it with the caller. Any thread may call it.
//
// A pipeline passes NaN on from stage to stage, so each note has a depth, and the coordinator takes
// the least: the stages' outputs from first to last, then the loss, then their gradients from last
// to first.
class OriginSearch {
 public:
  // The gradients that follow are of this microbatch, and in a pipeline of this of its `stages`.
  void Enter(int64_t microbatch, int stage = 0, int stages = 0);

  // Each says that the thing is not finite. They may come in any order.
  void NoteActivations(int64_t microbatch, int stage);
  void NoteLoss(int64_t microbatch);
  void NoteGradient(std::string_view partition);
  void NoteGradientOfWindow(std::string_view partition);  // Of whichever microbatch.

  // Whether NoteGradient could still change anything.
  bool WantsGradients() const;

  void Summarise(v1::Step& step) const;
  void CopyTo(OriginSearch& other) const;  // No other thread has `other` yet.
  void Clear();

 private:
  struct Finding {
    uint32_t depth;
    std::optional<int64_t> microbatch;
    Origin::Place place;
    std::string partition;
  };

  static void KeepEarlier(std::optional<Finding>& kept, Finding found);
  uint32_t BackwardDepth() const { return static_cast<uint32_t>(2 * stages_ - stage_); }

  mutable std::mutex mutex_;
  std::optional<int64_t> microbatch_;
  int stage_ = 0;
  int stages_ = 0;
  std::optional<Finding> forward_;  // In activations or a loss.
  std::optional<Finding> backward_;
};

}  // namespace gradcoord
