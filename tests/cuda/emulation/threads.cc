#include "threads.h"

#include <cuda_runtime.h>
#include <sanitizer/common_interface_defs.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <array>
#include <cstdio>
#include <cstdlib>

#include "gradcoord/core/float_mode.h"

dim3 threadIdx;
dim3 blockIdx;
dim3 gridDim;

namespace gradcoord::emulation {
namespace {

constexpr unsigned kLanes = 32;
constexpr unsigned kMaxThreads = 256;
constexpr size_t kStackBytes = size_t{1} << 17;

enum class State { kReady, kAtReduction, kAtShuffle, kAtBarrier, kDone };

struct Fiber {
  void* registers[5] = {};
  const void* stack = nullptr;
  size_t stack_bytes = 0;
  State state = State::kDone;
  uint64_t value = 0;   // Given to a reduction or a shuffle, and then its result.
  unsigned source = 0;  // The lane that a shuffle reads.
  Combine* combine = nullptr;
};

Fiber scheduler;
std::array<Fiber, kMaxThreads> fibers;
const std::function<void()>* kernel = nullptr;
unsigned blocks_run = 0;

// A step makes millions of switches, and swapcontext makes a system call in each. So it only starts
// a fiber, and the compiler's own jumps do the rest.
[[gnu::noinline, gnu::no_sanitize_address]] void Jump(Fiber& to, ucontext_t* start) {
  if (start != nullptr) setcontext(start);
  __builtin_longjmp(to.registers, 1);
}

// AddressSanitizer must be told of each change of stack.
void Arrive([[maybe_unused]] void* saved, [[maybe_unused]] const Fiber& self) {
#ifdef __SANITIZE_ADDRESS__
  const bool from_scheduler = &self != &scheduler;
  __sanitizer_finish_switch_fiber(saved, from_scheduler ? &scheduler.stack : nullptr,
                                  from_scheduler ? &scheduler.stack_bytes : nullptr);
#endif
}

[[gnu::noinline, gnu::no_sanitize_address]] void Switch(Fiber& from, Fiber& to,
                                                        ucontext_t* start = nullptr) {
  void* saved = nullptr;
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_start_switch_fiber(&saved, to.stack, to.stack_bytes);
#endif
  // Through a pointer, so that the compiler cannot tell that it never returns.
  void (*volatile jump)(Fiber&, ucontext_t*) = Jump;
  if (__builtin_setjmp(from.registers) == 0) jump(to, start);
  Arrive(saved, from);
}

void Pause(State state) {
  Fiber& self = fibers[threadIdx.x];
  self.state = state;
  Switch(self, scheduler);
}

void FiberMain() {
  Arrive(nullptr, fibers[threadIdx.x]);
  for (;;) {
    (*kernel)();
    Pause(State::kDone);
  }
}

void Resume(unsigned thread) {
  Fiber& fiber = fibers[thread];
  threadIdx.x = thread;
  if (fiber.stack != nullptr) return Switch(scheduler, fiber);
  void* stack =
      mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  ucontext_t start;
  if (stack == MAP_FAILED || getcontext(&start) != 0) Fault("cannot make a thread's stack");
  fiber.stack = start.uc_stack.ss_sp = stack;
  fiber.stack_bytes = start.uc_stack.ss_size = kStackBytes;
  start.uc_link = nullptr;
  makecontext(&start, FiberMain, 0);
  Switch(scheduler, fiber, &start);
}

void Reduce(Fiber* lanes) {
  uint32_t result = lanes[0].value;
  for (unsigned i = 1; i < kLanes; ++i) result = lanes[0].combine(result, lanes[i].value);
  for (unsigned i = 0; i < kLanes; ++i) lanes[i].value = result;
}

void Shuffle(Fiber* lanes) {
  std::array<uint64_t, kLanes> given;
  for (unsigned i = 0; i < kLanes; ++i) given[i] = lanes[i].value;
  for (unsigned i = 0; i < kLanes; ++i) lanes[i].value = given[lanes[i].source];
}

// Runs a warp to its next barrier or its end, and says which.
State RunWarp(unsigned warp, bool backwards) {
  Fiber* const lanes = &fibers[warp * kLanes];
  for (;;) {
    for (unsigned i = 0; i < kLanes; ++i) Resume(warp * kLanes + (backwards ? kLanes - 1 - i : i));
    for (unsigned i = 1; i < kLanes; ++i) {
      if (lanes[i].state != lanes[0].state || lanes[i].combine != lanes[0].combine) {
        Fault("the lanes of a warp did not all reach the same reduction, shuffle or barrier");
      }
    }
    if (lanes[0].state == State::kAtReduction) {
      Reduce(lanes);
    } else if (lanes[0].state == State::kAtShuffle) {
      Shuffle(lanes);
    } else {
      return lanes[0].state;
    }
  }
}

void RunBlock(unsigned warps) {
  const bool backwards = blocks_run++ % 2 == 1;
  for (unsigned done = 0; done == 0;) {
    for (unsigned i = 0; i < warps; ++i) {
      if (RunWarp(backwards ? warps - 1 - i : i, backwards) == State::kDone) ++done;
    }
    if (done != 0 && done != warps) Fault("a warp ended while others waited at a barrier");
  }
}

}  // namespace

void Fault(const char* problem) {
  std::fprintf(stderr, "CUDA emulation: %s\n", problem);
  std::abort();
}

void RunGrid(const std::function<void()>& thread, unsigned blocks, unsigned block_threads) {
  if (block_threads % kLanes != 0 || block_threads > kMaxThreads) Fault("an unsupported block");
  const DefaultFloatMode mode;  // A GPU does not share the host's.
  kernel = &thread;
  gridDim.x = blocks;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) RunBlock(block_threads / kLanes);
}

uint32_t ReduceWarp(unsigned lanes, uint32_t value, Combine* combine) {
  if (lanes != 0xffffffff) Fault("only reductions over a whole warp are emulated");
  Fiber& self = fibers[threadIdx.x];
  self.value = value;
  self.combine = combine;
  Pause(State::kAtReduction);
  self.combine = nullptr;
  return self.value;
}

uint64_t ShuffleWarp(unsigned lanes, uint64_t value, unsigned source) {
  if (lanes != 0xffffffff || source >= kLanes) Fault("only shuffles of a whole warp are emulated");
  Fiber& self = fibers[threadIdx.x];
  self.value = value;
  self.source = source;
  Pause(State::kAtShuffle);
  return self.value;
}

}  // namespace gradcoord::emulation

void __syncthreads() { gradcoord::emulation::Pause(gradcoord::emulation::State::kAtBarrier); }
