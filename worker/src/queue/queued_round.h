#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "gradcoord/core/step.h"
#include "gradcoord/kernels/queued_passes.h"

namespace gradcoord::worker {

// The host's side of one queued step: wait for the read pass, decide, and answer the stream. The
// Relay's thread runs it. Its layout and its PendingStep share it, and may call it from any thread.
class QueuedRound {
 public:
  // Makes the step's round, whether or not the stream has got there. It must not call CUDA.
  using Decide = std::function<absl::StatusOr<StepResult>(QueuedRound&)>;

  // The back end of `passes` outlives the round, as does whatever `decide` uses.
  QueuedRound(std::shared_ptr<kernels::QueuedPasses> passes, bool fused, Decide decide)
      : passes_(std::move(passes)), fused_(fused), decide_(std::move(decide)) {}
  // One that was never queued, and is over.
  explicit QueuedRound(absl::StatusOr<StepResult> outcome)
      : outcome_(std::move(outcome)), is_done_(true) {}

  // Always answers the stream.
  void Run();

  // For `decide`. These wait for the stream, unless the round is cancelled, and then say why.
  std::optional<std::string> AwaitRead() const;
  std::optional<std::string> AwaitProjections(uint64_t salt) const;
  const kernels::QueuedPasses& passes() const { return *passes_; }

  // Ends those waits. An interruption also ends the wait for the coordinator.
  void Cancel(const std::string& reason);
  void Interrupt(const std::string& reason);
  bool is_interrupted() const { return is_interrupted_; }

  // Cancels the round if its device has failed. It calls CUDA, so not from the Relay's thread.
  void CheckDevice();

  bool is_done() const { return is_done_; }
  const absl::StatusOr<StepResult>& outcome() const { return outcome_; }  // Once it is done.

  // Returns whether anyone had taken the outcome before.
  bool MarkTaken() { return is_taken_.exchange(true); }

 private:
  std::optional<std::string> Await(bool (kernels::QueuedPasses::*has_arrived)() const) const;

  mutable std::mutex mutex_;  // For `cancelled_`, and for `passes_` outside the Relay's thread.
  std::shared_ptr<kernels::QueuedPasses> passes_;  // Null once it is done.
  std::optional<std::string> cancelled_;
  const bool fused_ = false;
  Decide decide_;
  absl::StatusOr<StepResult> outcome_;
  std::atomic<bool> is_done_ = false;
  std::atomic<bool> is_interrupted_ = false;
  std::atomic<bool> is_taken_ = false;
};

}  // namespace gradcoord::worker
