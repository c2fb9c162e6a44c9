#include "queue/queued_round.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "queue/verdict.h"

namespace gradcoord::worker {

void QueuedRound::Run() {
  outcome_ = decide_(*this);
  passes_->Answer(VerdictOf(outcome_, fused_));
  decide_ = nullptr;
  {
    // The back end still has them. So it is never this thread that frees them, which calls CUDA.
    const std::lock_guard lock(mutex_);
    passes_.reset();
  }
  is_done_ = true;
}

std::optional<std::string> QueuedRound::AwaitRead() const {
  return Await(&kernels::QueuedPasses::has_read);
}

std::optional<std::string> QueuedRound::AwaitProjections(uint64_t salt) const {
  passes_->Project(salt);
  return Await(&kernels::QueuedPasses::has_projected);
}

// A device cannot wake a thread without a call of CUDA's, so this polls. The stream stands still
// from its arrival until the next look, which is about a thousandth of the wait so far.
std::optional<std::string> QueuedRound::Await(bool (kernels::QueuedPasses::*has_arrived)()
                                                  const) const {
  using std::chrono::steady_clock;
  constexpr std::chrono::nanoseconds kShortest = std::chrono::microseconds(10);
  constexpr std::chrono::nanoseconds kLongest = std::chrono::milliseconds(1);
  for (const auto start = steady_clock::now();;) {
    // In this order: who cancels may then let the stream go on, over sums that were never made.
    const bool arrived = (*passes_.*has_arrived)();
    {
      const std::lock_guard lock(mutex_);
      if (cancelled_ || arrived) return cancelled_;
    }
    std::this_thread::sleep_for(std::clamp<std::chrono::nanoseconds>(
        (steady_clock::now() - start) / 1000, kShortest, kLongest));
  }
}

void QueuedRound::Cancel(const std::string& reason) {
  const std::lock_guard lock(mutex_);
  if (!cancelled_) cancelled_ = reason;
}

void QueuedRound::Interrupt(const std::string& reason) {
  Cancel(reason);
  is_interrupted_ = true;
}

void QueuedRound::CheckDevice() {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<kernels::QueuedPasses> passes = passes_;
  lock.unlock();  // CUDA may block until the stream has its answer.
  if (const auto error = passes ? passes->CheckDevice() : std::nullopt) Cancel(error->message);
}

}  // namespace gradcoord::worker
