#pragma once

#include <nanobind/ndarray.h>

#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "calls.h"
#include "gradcoord/worker/accumulator.h"
#include "gradcoord/worker/layout.h"

// DLPack arrays as the worker's views. Nothing is copied. What does not fit raises ArgumentError.
// All of it needs the GIL.
namespace gradcoord::python {

// Keeps the producer's memory alive. Destroy it with the GIL.
using Array = nb::ndarray<nb::ro>;

struct Imported {
  Array array;
  bool is_torchs = false;  // So it can be written, and is used on torch's current stream.
};

// How a call uses its gradients.
enum class Use {
  kRead,   // Their order in memory does not matter,
  kWrite,  // nor here.
  kAdd,    // Element by element, so they must be row-major.
};

// One call's gradients. The lists have one length; an array or an `out` may be None. With a
// `layout`, those that are padded must be row-major.
class Gradients {
 public:
  Gradients(std::vector<std::string> names, const nb::list& arrays,
            const std::optional<nb::list>& outs, Use use, const Layout* layout);
  // The same in far less time, if each is None or one of TorchTensors' own, and otherwise null.
  static std::unique_ptr<Gradients> OfTorch(const nb::list& names, const nb::list& tensors,
                                            bool write);
  Gradients(const Gradients&) = delete;
  Gradients& operator=(const Gradients&) = delete;
  // Waits for the work that was queued on GPU arrays other than torch's. Their libraries cannot
  // know of it, and may read or reuse the memory on any stream.
  ~Gradients();

  // Says that the gradient of that name has only these rows. See Gradient::rows.
  using Rows = nb::ndarray<const int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
  void SetRows(const std::string& name, const Rows& rows, int64_t row_length);

  const std::vector<Gradient>& present() const { return present_; }
  const std::vector<NamedTensor>& all() const { return all_; }

 private:
  Gradients() = default;

  std::vector<nb::object> owners_;  // Of what OfTorch's names and views point to.
  std::vector<std::string> names_;
  std::vector<Imported> arrays_;
  std::vector<Rows> rows_;
  std::vector<Gradient> present_;
  std::vector<NamedTensor> all_;
  std::unordered_map<int, TensorView> awaited_;  // One such array of each device.
};

// Balance::Add, on a row-major array.
void AddToBalance(Balance& balance, const std::string& name, nb::handle array, int64_t first,
                  double share);

// ReduceTerms, on row-major arrays of one shape. `normalizers` and `valid` may be None.
LossTotals SumTerms(nb::handle values, nb::handle normalizers, nb::handle valid);

// A flat array on `view`, which is float32 or float64 and lies in `memory`. On the CPU it is
// NumPy's, and on a GPU it only speaks DLPack.
nb::object ToArray(const TensorView& view, std::shared_ptr<void> memory);

}  // namespace gradcoord::python
