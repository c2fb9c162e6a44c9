#include "torch_tensors.h"

#include <cstdint>
#include <utility>

namespace gradcoord::python {
namespace {

// DLPackExchangeAPI, as far as it is needed.
struct ExchangeTable {
  uint32_t version[2];
  void* older_table;
  void* other_functions[3];
  int (*describe)(void* object, nb::dlpack::dltensor* tensor);  // May be null.
};

// The number of elements, if they are in row-major order.
std::optional<int64_t> RowMajorSize(const nb::dlpack::dltensor& tensor) {
  int64_t size = 1;
  bool is_row_major = true;
  for (int i = tensor.ndim; i-- > 0;) {
    if (tensor.shape[i] != 1 && tensor.strides != nullptr && tensor.strides[i] != size) {
      is_row_major = false;
    }
    size *= tensor.shape[i];
  }
  return is_row_major || size == 0 ? std::optional(size) : std::nullopt;
}

}  // namespace

nb::object FromPackage(const char* name) {
  return nb::module_::import_("gradcoord._arrays").attr(name);
}

std::optional<DType> FloatType(nb::dlpack::dtype type) {
  using Code = nb::dlpack::dtype_code;
  const auto is = [&](Code code, uint8_t bits) {
    return type == nb::dlpack::dtype{static_cast<uint8_t>(code), bits, 1};
  };
  if (is(Code::Float, 32)) return DType::kFloat32;
  if (is(Code::Bfloat, 16)) return DType::kBFloat16;
  if (is(Code::Float, 16)) return DType::kFloat16;
  if (is(Code::Float, 64)) return DType::kFloat64;
  return std::nullopt;
}

TorchTensors::TorchTensors() {
  constexpr const char* kName = "dlpack_exchange_api";
  const nb::object found = FromPackage("torch_exchange")();
  if (found.is_none()) return;
  const nb::object capsule = found[0];
  if (PyCapsule_IsValid(capsule.ptr(), kName) == 0) return;
  const auto* table = static_cast<const ExchangeTable*>(PyCapsule_GetPointer(capsule.ptr(), kName));
  if (table->version[0] != 1) return;
  describe_ = table->describe;
  tensor_type_ = found[1];
  parameter_type_ = found[2];
  untyped_storage_ = tensor_type_.attr("untyped_storage");
  storage_offset_ = tensor_type_.attr("storage_offset");
}

std::optional<TensorView> TorchTensors::View(nb::handle object) {
  if (describe_ == nullptr) return std::nullopt;
  if (!object.type().is(tensor_type_) && !object.type().is(parameter_type_)) return std::nullopt;
  nb::dlpack::dltensor tensor;
  if (describe_(object.ptr(), &tensor) != 0) {  // Such as a sparse one.
    PyErr_Clear();
    return std::nullopt;
  }
  const std::optional<DType> dtype = FloatType(tensor.dtype);
  const std::optional<int64_t> size = RowMajorSize(tensor);
  const int type = tensor.device.device_type;
  const bool on_gpu = type == nb::device::cuda::value && tensor.device.device_id >= 0;
  if (!dtype || !size || !(on_gpu || type == nb::device::cpu::value)) return std::nullopt;
  TensorView view{nullptr, *size, *dtype};
  if (on_gpu) {
    view.device = {DeviceType::kCuda, tensor.device.device_id};
    view.stream = StreamOf(view.device.index);
  }
  if (view.size == 0) return view;
  if (tensor.data == nullptr || !IsWithinStorage(object, view)) return std::nullopt;
  view.data = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  return view;
}

// An engine may have freed or shrunk it, which DLPack does not show.
bool TorchTensors::IsWithinStorage(nb::handle object, const TensorView& view) {
  try {
    const size_t held = nb::len(owners_.emplace_back(untyped_storage_(object)));
    size_t offset = 0;
    return nb::try_cast(storage_offset_(object), offset) &&
           offset * ElementBytes(view.dtype) + view.bytes() <= held;
  } catch (const nb::python_error& error) {  // As within one of torch.func's transforms.
    if (!error.matches(PyExc_Exception)) throw;
    return false;
  }
}

void* TorchTensors::StreamOf(int device) {
  if (std::cmp_greater_equal(device, streams_.size())) streams_.resize(device + 1);
  std::optional<void*>& stream = streams_[device];
  if (!stream) stream = PyLong_AsVoidPtr(FromPackage("torch_stream")(device).ptr());
  return *stream;
}

}  // namespace gradcoord::python
