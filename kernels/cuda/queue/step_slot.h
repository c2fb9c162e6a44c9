#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "cuda/queue/mailbox.h"
#include "cuda/table.h"
#include "gradcoord/kernels/queued_passes.h"

namespace gradcoord::kernels::cuda {

// One queued step's memory, which is laid out alike in pinned memory and on the device:
//
//   mailbox, or the decision | the three passes' tables | their records | groups' decisions |
//   fetches
//
// StepSlots owns it. QueuedPasses says which threads may call it; the rest is the owner's.
class StepSlot final : public QueuedPasses {
 public:
  StepSlot(int device, int max_blocks, bool is_captured)
      : device_(device), max_blocks_(max_blocks), is_captured_(is_captured) {}
  StepSlot(const StepSlot&) = delete;
  StepSlot& operator=(const StepSlot&) = delete;
  ~StepSlot() override;  // Waits for its step.

  static size_t BytesFor(const QueuedWork& work);
  bool Fits(int device, size_t bytes) const { return device == device_ && bytes <= bytes_; }
  bool HasTablesOf(const QueuedWork& work) const;

  // Whether the stream has finished with it, and the wait for that.
  [[nodiscard]] std::optional<Error> Query(bool& is_idle) const;
  [[nodiscard]] std::optional<Error> Wait() const;

  // For these two the device is current. The first is called once, and the second while idle.
  [[nodiscard]] std::optional<Error> Allocate(size_t bytes);
  [[nodiscard]] std::optional<Error> QueueRead(const QueuedWork& work);

  std::optional<Error> QueueWrite() override;
  std::optional<Error> CheckDevice() const override;
  bool has_read() const override { return Reached() != 0; }
  void Stats(size_t tensor, TensorStats& stats) const override;
  const std::byte* fetched() const override { return host_ + fetches_; }
  void Project(uint64_t salt) override;
  bool has_projected() const override { return Reached() == kWriteWait; }
  sketch::Projection ProjectionOf(size_t tensor) const override;
  void Answer(const Verdict& verdict) override;

 private:
  struct Pass {
    std::vector<KernelLaunch> launches;
    size_t records = 0;  // An offset in the memory, as these are too.
    size_t record_bytes = 0;
    std::vector<size_t> record_of;  // For each tensor; 0 if it has none.
  };

  Mailbox& mailbox() const { return *reinterpret_cast<Mailbox*>(host_); }
  unsigned Reached() const;
  void Post(unsigned wait, const Mailbox::Answer& answer);

  void WriteTables(const QueuedWork& work);
  void WriteScalingTable(size_t table);
  Decision* GroupsIn(std::byte* memory) const {
    return reinterpret_cast<Decision*>(memory + groups_);
  }
  std::optional<Error> QueuePass(const Pass& pass);
  std::optional<Error> QueueWait(unsigned wait);
  // Marks the slot as in use up to here, also after an `error`, which it returns.
  std::optional<Error> Mark(const std::optional<Error>& error);

  const int device_;
  const int max_blocks_;
  const bool is_captured_;
  size_t bytes_ = 0;
  std::byte* host_ = nullptr;
  std::byte* on_device_ = nullptr;
  cudaEvent_t event_ = nullptr;

  // What the tables were made from. They are on the device if `has_tables_`.
  bool has_tables_ = false;
  std::vector<TensorView> tensors_;
  std::vector<int64_t> firsts_;
  std::vector<ScaleTask> tasks_;
  std::vector<size_t> group_ends_;
  Pass read_;
  Pass project_;
  Pass write_;
  size_t groups_ = 0;
  size_t fetches_ = 0;

  // Of the present step.
  cudaStream_t stream_ = nullptr;
  StepScalars* scalars_ = nullptr;
  std::function<Verdict(const QueuedPasses&)> decide_;
};

}  // namespace gradcoord::kernels::cuda
