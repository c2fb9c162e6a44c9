#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "gradcoord/worker/cross_entropy.h"
#include "model/matrix.h"

namespace gradcoord::trainer {

// Elements in a processor's memory. They may outlive it.
template <typename Real>
struct Buffer {
  std::shared_ptr<void> owner;
  std::span<Real> elements;
};

// The CPU or one GPU: its memory, and the arithmetic that the model is written in. Real is float,
// or double for checking gradients.
//
// Every Real is in the processor's memory unless it is called `host`. Indices and labels are in the
// host's. Work may be queued, and runs in order. After a failure every call does nothing, so a
// caller checks status() once, before it uses a result. It belongs to the thread that made it.
template <typename Real>
class Processor {
 public:
  using In = Matrix<const Real>;
  using Out = Matrix<Real>;

  virtual ~Processor() = default;

  virtual Place place() const = 0;
  virtual absl::Status status() const = 0;  // The first failure.

  // Zeros; none after a failure.
  virtual Buffer<Real> Allocate(size_t count) = 0;
  // The elements where the host can read them, until the processor's next call.
  virtual absl::StatusOr<std::span<const Real>> Read(std::span<const Real> elements) = 0;
  virtual void Write(std::span<const Real> host, std::span<Real> elements) = 0;
  virtual void Zero(std::span<Real> elements) = 0;

  // out += a b.
  virtual void AddProduct(In a, In b, Out out) = 0;

  // Fills `out`, in order, with the rows of `table` that `indices` name. With zeros for indices
  // it gives every row a bias.
  virtual void GatherRows(In table, std::span<const int> indices, Out out) = 0;
  // The reverse: adds each of those pieces of `pieces` to its row of `table`.
  virtual void ScatterAddRows(In pieces, std::span<const int> indices, Out table) = 0;

  virtual void Tanh(Out values) = 0;
  // Multiplies `gradient` by the slope of Tanh, given what Tanh returned.
  virtual void TanhBackward(In outputs, Out gradient) = 0;

  // Returns the cross-entropy of each row of the head against its label, summed, and adds the
  // gradient of that sum to `gradients`. Each label is a class. No span is empty.
  virtual LossTotals CrossEntropy(const Head<Real>& head, std::span<const int64_t> labels,
                                  double smoothing, const HeadGradients<Real>& gradients) = 0;
};

template <typename Real>
std::shared_ptr<Processor<Real>> MakeCpuProcessor();

// Takes the card that `local_rank` gives, modulo their number, and makes it the thread's current
// one. Or says why there is none to use. Link gradcoord::trainer_cuda.
absl::StatusOr<std::shared_ptr<Processor<float>>> MakeGpuProcessor(int local_rank);

}  // namespace gradcoord::trainer
