#pragma once

#include "cuda/launch.h"
#include "gradcoord/kernels/queued_passes.h"

// How a stream waits for the host: a kernel of one thread spins on pinned memory.
namespace gradcoord::kernels::cuda {

// The waits, which are also the answers. An answer ends the waits up to its own number.
inline constexpr unsigned kProjectWait = 1;
inline constexpr unsigned kWriteWait = 2;

// In pinned memory, which every device can reach at the host's address. Each word has one writer.
struct Mailbox {
  struct Answer {
    Decision decision;
    StepScalars scalars;
  };

  unsigned reached = 0;                // The stream's last wait.
  alignas(128) unsigned answered = 0;  // Set after the answer, which then stays as it is.
  Answer answers[kWriteWait];
};

struct WaitLaunch {
  Mailbox* mailbox = nullptr;
  unsigned wait = 0;
  // On the device, for the answer. The second may be null.
  Decision* decision = nullptr;
  StepScalars* scalars = nullptr;
  // A decision for each group of the write pass: in pinned memory, and its place on the device.
  const Decision* answered_groups = nullptr;
  Decision* groups = nullptr;
  size_t group_count = 0;
};

using WaitFunction = void(WaitLaunch);
WaitFunction* WaitKernel();

}  // namespace gradcoord::kernels::cuda
