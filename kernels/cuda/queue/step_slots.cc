#include "cuda/queue/step_slots.h"

#include <algorithm>
#include <mutex>

#include "cuda/queue/step_slot.h"
#include "cuda/runtime.h"

namespace gradcoord::kernels::cuda {
namespace {

// A graph may be replayed at any time, so its slot is its own until the process ends.
std::optional<Error> TakeForGraph(const QueuedWork& work, int max_blocks,
                                  std::shared_ptr<StepSlot>& slot) {
  static std::mutex mutex;
  static auto* const kept = new std::vector<std::shared_ptr<StepSlot>>;
  const int device = work.place.device.index;
  slot = std::make_shared<StepSlot>(device, max_blocks, /*is_captured=*/true);
  {
    const std::lock_guard lock(mutex);
    kept->push_back(slot);
  }
  // In any other mode, allocating would spoil the capture.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  GRADCOORD_CUDA(device, cudaThreadExchangeStreamCaptureMode, &mode);
  std::optional<Error> error = slot->Allocate(StepSlot::BytesFor(work));
  GRADCOORD_CUDA(device, cudaThreadExchangeStreamCaptureMode, &mode);
  return error;
}

}  // namespace

std::optional<Error> StepSlots::QueueRead(const QueuedWork& work,
                                          std::shared_ptr<QueuedPasses>& passes) {
  const int device = work.place.device.index;
  auto* const stream = static_cast<cudaStream_t>(work.place.stream);
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  if (work.decide) {
    GRADCOORD_CUDA(device, cudaStreamIsCapturing, stream, &status);
  } else {
    GRADCOORD_TRY(CheckNotCapturing(device, stream));  // Nobody would answer a replay.
  }
  std::shared_ptr<StepSlot> slot;
  GRADCOORD_TRY(status == cudaStreamCaptureStatusNone ? Take(work, slot)
                                                      : TakeForGraph(work, max_blocks_, slot));
  GRADCOORD_TRY(slot->QueueRead(work));
  passes = std::move(slot);
  return std::nullopt;
}

std::optional<Error> StepSlots::Take(const QueuedWork& work, std::shared_ptr<StepSlot>& slot) {
  const int device = work.place.device.index;
  const size_t bytes = StepSlot::BytesFor(work);
  auto chosen = slots_.end();
  for (auto each = slots_.begin(); each != slots_.end(); ++each) {
    if (!(*each)->Fits(device, bytes)) continue;
    const bool has_tables = (*each)->HasTablesOf(work);
    if (!has_tables && chosen != slots_.end()) continue;
    bool is_idle = false;
    GRADCOORD_TRY((*each)->Query(is_idle));
    if (is_idle) chosen = each;
    if (is_idle && has_tables) break;
  }
  if (chosen == slots_.end() && slots_.size() == kMostSlots) {
    chosen = slots_.begin();
    GRADCOORD_TRY((*chosen)->Wait());
  }
  if (chosen != slots_.end()) {
    slot = std::move(*chosen);
    slots_.erase(chosen);
  }
  if (!slot || !slot->Fits(device, bytes)) {
    slot = std::make_shared<StepSlot>(device, max_blocks_, /*is_captured=*/false);
    if (std::optional<Error> error = slot->Allocate(bytes)) {
      // A framework's cache may have taken all memory since the first step. Waiting will do.
      chosen = std::ranges::find_if(slots_, [&](auto& each) { return each->Fits(device, bytes); });
      if (chosen == slots_.end()) return error;
      GRADCOORD_TRY((*chosen)->Wait());
      slot = std::move(*chosen);
      slots_.erase(chosen);
    }
  }
  slots_.push_back(slot);
  return std::nullopt;
}

}  // namespace gradcoord::kernels::cuda
