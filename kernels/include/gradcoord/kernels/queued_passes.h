#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "gradcoord/kernels/backend.h"

namespace gradcoord {

// What a queued step leaves beside its gradients, for later work on their stream.
struct StepScalars {
  double norm = 0;  // Both are NaN after an error.
  double loss = 0;
  float divisor = 1;    // For a fused optimizer: what is left to divide the gradients by,
  float found_inf = 0;  // and 1 unless the step is `ok`.
  bool ok = true;       // There was no error, and the step is finite and not skipped.
  float no_update = 0;  // A `found_inf` that is also 1 if the step has no weight.
};
static_assert(sizeof(StepScalars) == 32);

namespace kernels {

// The host's answer to a stream that waits between the read pass and the write pass.
struct Verdict {
  Factor factor;        // A mantissa of 0 or NaN is multiplied like any other.
  bool clears = false;  // The targets become zero instead, whatever the sources hold.
  StepScalars scalars;
  std::vector<Factor> factors;  // If there are any, one for each group, in place of `factor`.
};

class QueuedPasses;

// Device memory that comes to the host with the read pass's results.
struct Fetch {
  const void* data = nullptr;
  size_t bytes = 0;     // A multiple of 8.
  bool clears = false;  // It is zero afterwards.
};

// The passes of one step. All views are empty or IsAt `place`, and are such as Measure and Scale
// accept. The spans are only read during QueueRead.
struct QueuedWork {
  Place place;
  std::span<const TensorView> tensors;
  std::span<const int64_t> firsts;  // As for Measure. Those with a checksum can be projected too.
  std::span<const ScaleTask> tasks;
  // If given, the tasks lie in groups that have a factor each, and end at these indices.
  std::span<const size_t> group_ends;
  std::span<const Fetch> fetches;
  StepScalars* scalars = nullptr;  // On the device, or null.
  // If given, it answers on a thread of CUDA's when the stream gets there, and in each replay of a
  // graph. It must not block or call CUDA, and owns all that it uses.
  std::function<Verdict(const QueuedPasses&)> decide;
};

inline bool IsAt(const TensorView& view, Place place) {
  return view.size == 0 || (view.size > 0 && view.data != nullptr && view.device == place.device &&
                            view.stream == place.stream);
}

// A step on a GPU's stream, which waits there for the host's verdict while the host goes on:
//
//   read pass -> wait -> projections, if asked for -> wait -> write pass
//
// The back end's owner gets it from QueueRead, and has finished with it by its next QueueRead.
class QueuedPasses {
 public:
  virtual ~QueuedPasses() = default;

  // Queues all that follows the read pass. Any CUDA call may block until the wait is over, this one
  // included. So unless the work can `decide`, another thread must already be set to Answer.
  [[nodiscard]] virtual std::optional<Error> QueueWrite() = 0;

  // Why the stream will never get to the wait, if its device has failed. From any thread.
  [[nodiscard]] virtual std::optional<Error> CheckDevice() const = 0;

  // The rest is for the one thread that answers. None of it blocks or calls CUDA.

  virtual bool has_read() const = 0;
  // After that: what the read pass found in a tensor, and the fetches one after another.
  virtual void Stats(size_t tensor, TensorStats& stats) const = 0;
  virtual const std::byte* fetched() const = 0;

  // Asks for the projections, whose positions are each tensor's own plus `salt`. Asking again does
  // nothing. Some tensor has a checksum.
  virtual void Project(uint64_t salt) = 0;
  virtual bool has_projected() const = 0;
  virtual sketch::Projection ProjectionOf(size_t tensor) const = 0;

  // Ends both waits, also if the stream has yet to reach them. Once.
  virtual void Answer(const Verdict& verdict) = 0;
};

}  // namespace kernels
}  // namespace gradcoord
