#pragma once

#include <nanobind/ndarray.h>

#include <optional>
#include <vector>

#include "calls.h"
#include "gradcoord/kernels/tensor_view.h"

namespace gradcoord::python {

// Views of torch's ordinary tensors, through DLPack's table of C functions. That makes no capsule,
// and so takes a third of the time. One call from Python owns it, and uses it with the GIL.
class TorchTensors {
 public:
  TorchTensors();

  // Nothing unless the object is exactly a Tensor or a Parameter, of real floats, row-major, on the
  // CPU or a GPU, and within its storage. It does not show whether the tensor is a negated view.
  std::optional<TensorView> View(nb::handle object);

  // The storages that the views are on.
  std::vector<nb::object> TakeOwners() { return std::move(owners_); }

 private:
  bool IsWithinStorage(nb::handle object, const TensorView& view);
  void* StreamOf(int device);

  int (*describe_)(void* object, nb::dlpack::dltensor* tensor) = nullptr;  // Null with no torch.
  nb::object tensor_type_;
  nb::object parameter_type_;
  nb::object untyped_storage_;
  nb::object storage_offset_;
  std::vector<std::optional<void*>> streams_;  // By device.
  std::vector<nb::object> owners_;
};

// The type, if it is one of the kernels'.
std::optional<DType> FloatType(nb::dlpack::dtype type);

// A function of gradcoord._arrays.
nb::object FromPackage(const char* name);

}  // namespace gradcoord::python
