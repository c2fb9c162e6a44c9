// The wait between a queued step's passes.

#include <cuda_runtime.h>

#include <atomic>
#include <cstddef>

#include "cuda/queue/mailbox.h"

namespace gradcoord::kernels::cuda {
namespace {

// A release and an acquire, towards the host. The emulation's are those that ThreadSanitizer knows.
__device__ void Publish(unsigned& word, unsigned value) {
#ifdef __CUDACC__
  __threadfence_system();
  *static_cast<volatile unsigned*>(&word) = value;
#else
  std::atomic_ref(word).store(value, std::memory_order_release);
#endif
}

__device__ unsigned Observe(unsigned& word) {
#ifdef __CUDACC__
  const unsigned value = *static_cast<volatile unsigned*>(&word);
  __threadfence_system();
  return value;
#else
  return std::atomic_ref(word).load(std::memory_order_acquire);
#endif
}

// Past every cache.
template <typename Value>
__device__ void CopyFromHost(const Value& from, Value* to) {
  static_assert(alignof(Value) == sizeof(Word));
#pragma unroll
  for (size_t i = 0; i < sizeof(Value) / sizeof(Word); ++i) {
    reinterpret_cast<Word*>(to)[i] = reinterpret_cast<const volatile Word*>(&from)[i];
  }
}

// It has no time limit, as a round lasts until its slowest rank comes. The host always answers.
__global__ void WaitForHost(WaitLaunch launch) {
  constexpr unsigned kNapNanoseconds = 200;
  Mailbox& mailbox = *launch.mailbox;
  Publish(mailbox.reached, launch.wait);
  unsigned answered = 0;
  while ((answered = Observe(mailbox.answered)) < launch.wait) __nanosleep(kNapNanoseconds);
  const Mailbox::Answer& answer = mailbox.answers[answered - 1];
  CopyFromHost(answer.decision, launch.decision);
  if (launch.scalars != nullptr) CopyFromHost(answer.scalars, launch.scalars);
  for (size_t i = 0; i < launch.group_count; ++i) {
    CopyFromHost(launch.answered_groups[i], launch.groups + i);
  }
}

}  // namespace

WaitFunction* WaitKernel() { return WaitForHost; }

}  // namespace gradcoord::kernels::cuda
