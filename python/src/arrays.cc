#include "arrays.h"

#include <algorithm>
#include <span>
#include <utility>

#include "gradcoord/core/text.h"

namespace gradcoord::python {
namespace {

using Code = nb::dlpack::dtype_code;

// Names an array in a message, which is built only if it is needed.
struct Label {
  const char* what;
  const std::string* name = nullptr;

  [[noreturn]] void Refuse(const std::string& problem) const {
    RaiseArgument(what + (name != nullptr ? " of " + Quote(*name) : "") + " " + problem);
  }
};

Array Import(nb::handle object, bool written, const Label& label) {
  if (nb::ndarray<> array; written && nb::try_cast(object, array, false)) return Array(array);
  Array array;
  if (!nb::try_cast(object, array, false)) {
    label.Refuse("is of type " + Printable(nb::inst_name(object).c_str(), 80) +
                 ", and DLPack cannot share it. Give a NumPy or torch array of floats, in this "
                 "machine's byte order");
  }
  if (written) label.Refuse("is read-only, and this call writes to it");
  return array;
}

std::string TypeName(nb::dlpack::dtype type) {
  const std::string bits = std::to_string(type.bits);
  switch (static_cast<Code>(type.code)) {
    case Code::Int:
      return "int" + bits;
    case Code::UInt:
      return "uint" + bits;
    case Code::Float:
      return "float" + bits;
    case Code::Complex:
      return "complex" + bits;
    case Code::Bool:
      return "bool";
    default:
      return "another type of " + bits + " bits";
  }
}

DType TypeOf(const Array& array, const Label& label) {
  const nb::dlpack::dtype type = array.dtype();
  const auto is = [&](Code code, uint8_t bits) {
    return type == nb::dlpack::dtype{static_cast<uint8_t>(code), bits, 1};
  };
  if (is(Code::Float, 32)) return DType::kFloat32;
  if (is(Code::Bfloat, 16)) return DType::kBFloat16;
  if (is(Code::Float, 16)) return DType::kFloat16;
  if (is(Code::Float, 64)) return DType::kFloat64;
  label.Refuse("is " + TypeName(type) + "; it must be float16, bfloat16, float32 or float64");
}

Device DeviceOf(const Array& array, const Label& label) {
  const int type = array.device_type();
  if (type == nb::device::cpu::value || type == nb::device::cuda_host::value) return {};
  if (type == nb::device::cuda::value) return {DeviceType::kCuda, array.device_id()};
  label.Refuse("is on a device that gradcoord cannot read (DLPack type " + std::to_string(type) +
               ")");
}

std::span<const int64_t> ShapeOf(const Array& array) { return {array.shape_ptr(), array.ndim()}; }

bool IsRowMajor(const Array& array) {
  if (array.size() == 0) return true;
  int64_t expected = 1;
  for (size_t i = array.ndim(); i-- > 0;) {
    if (array.shape(i) != 1 && array.stride(i) != expected) return false;
    expected *= ShapeOf(array)[i];
  }
  return true;
}

// The stride and length of each dimension that is longer than 1.
std::vector<std::pair<int64_t, int64_t>> Axes(const Array& array) {
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (size_t i = 0; i < array.ndim(); ++i) {
    if (array.shape(i) != 1) axes.emplace_back(array.stride(i), ShapeOf(array)[i]);
  }
  return axes;
}

// Whether its elements fill a range of memory, in some order of the dimensions.
bool IsDense(const Array& array) {
  auto axes = Axes(array);
  std::sort(axes.begin(), axes.end());
  int64_t expected = 1;
  for (const auto& [stride, length] : axes) {
    if (stride != expected) return false;
    expected *= length;
  }
  return true;
}

TensorView ViewOf(const Array& array, const Label& label) {
  // Whether it may be written was settled by Import.
  return {const_cast<void*>(array.data()), static_cast<int64_t>(array.size()), TypeOf(array, label),
          DeviceOf(array, label)};
}

// The streams that order the work on one call's arrays.
class Streams {
 public:
  // torch's tensors come as bare capsules, made with no wait. Other libraries are asked through
  // __dlpack__, which makes their arrays ready on the default stream.
  TensorView Place(nb::handle object, TensorView view) {
    if (view.device.type != DeviceType::kCuda || !PyCapsule_CheckExact(object.ptr())) return view;
    const auto [entry, is_new] = torch_.try_emplace(view.device.index);
    if (is_new) {
      const nb::object find = nb::module_::import_("gradcoord._arrays").attr("torch_stream");
      entry->second = PyLong_AsVoidPtr(find(view.device.index).ptr());
    }
    view.stream = entry->second;
    return view;
  }

 private:
  std::unordered_map<int, void*> torch_;
};

void RequireRowMajor(const Array& array, const Label& label, const char* reason) {
  if (IsRowMajor(array)) return;
  label.Refuse(std::string{"is not contiguous"} + reason +
               ". Give a copy made by contiguous() or numpy.ascontiguousarray");
}

void CheckOrder(const Array& array, const Label& label, Use use, const Padded* padded) {
  if (IsRowMajor(array)) return;
  if (use == Use::kAdd || !IsDense(array)) RequireRowMajor(array, label, "");
  if (padded == nullptr) return;
  const auto shard = padded->find(*label.name);
  if (shard != padded->end() && static_cast<int64_t>(array.size()) > shard->second) {
    RequireRowMajor(array, label, ", so its padding is not at its end");
  }
}

}  // namespace

Gradients::Gradients(std::vector<std::string> names, const nb::list& arrays,
                     const std::optional<nb::list>& outs, Use use, const Padded* padded)
    : names_(std::move(names)) {
  arrays_.reserve(names_.size() * (outs ? 2 : 1));
  present_.reserve(names_.size());
  Streams streams;
  for (size_t i = 0; i < names_.size(); ++i) {
    const nb::object object = arrays[i];
    if (object.is_none()) {
      if (use == Use::kAdd) all_.push_back({names_[i]});
      continue;
    }
    nb::object out = nb::none();
    if (outs) out = (*outs)[i];
    const Label label{"the gradient", &names_[i]};
    const Array& array =
        arrays_.emplace_back(Import(object, use == Use::kWrite && out.is_none(), label));
    Gradient& gradient =
        present_.emplace_back(Gradient{.name = names_[i],
                                       .values = streams.Place(object, ViewOf(array, label)),
                                       .write = use == Use::kWrite});
    CheckOrder(array, label, use, padded);
    if (use == Use::kAdd) all_.push_back({names_[i], gradient.values});
    if (out.is_none()) continue;

    const Label out_label{"the `out` buffer", &names_[i]};
    const Array& target = arrays_.emplace_back(Import(out, true, out_label));
    gradient.out = streams.Place(out, ViewOf(target, out_label));
    if (!(IsRowMajor(array) && IsRowMajor(target)) && Axes(array) != Axes(target)) {
      out_label.Refuse("is not laid out as its gradient is. Make it with empty_like");
    }
  }
}

Terms::Terms(nb::handle values, nb::handle normalizers, nb::handle valid) {
  arrays_.reserve(3);
  const auto import = [this](nb::handle object, const Label& label) -> const Array& {
    const Array& array = arrays_.emplace_back(Import(object, false, label));
    RequireRowMajor(array, label, "");
    if (!std::ranges::equal(ShapeOf(array), ShapeOf(arrays_.front()))) {
      label.Refuse("has the shape " + FormatShape(ShapeOf(array)) + ", and `values` has " +
                   FormatShape(ShapeOf(arrays_.front())));
    }
    return array;
  };
  Streams streams;
  const auto view = [&](nb::handle object, const Label& label) {
    return streams.Place(object, ViewOf(import(object, label), label));
  };
  terms_.values = view(values, {"`values`"});
  if (!normalizers.is_none()) terms_.normalizers = view(normalizers, {"`normalizers`"});
  if (valid.is_none()) return;
  const Label label{"`valid`"};
  const Array& mask = import(valid, label);
  if (mask.dtype() != nb::dtype<bool>() && mask.dtype() != nb::dtype<uint8_t>()) {
    label.Refuse("is " + TypeName(mask.dtype()) + "; it must be bool or uint8");
  }
  terms_.valid = {static_cast<const uint8_t*>(mask.data()), static_cast<int64_t>(mask.size()),
                  DeviceOf(mask, label)};
}

nb::object ToArray(const TensorView& view, std::shared_ptr<void> memory) {
  using Memory = std::shared_ptr<void>;
  const nb::capsule owner(new Memory(std::move(memory)),
                          [](void* held) noexcept { delete static_cast<Memory*>(held); });
  const auto size = static_cast<size_t>(view.size);
  const auto type = view.dtype == DType::kFloat64 ? nb::dtype<double>() : nb::dtype<float>();
  if (view.device.type == DeviceType::kCpu) {
    return nb::ndarray<nb::numpy>(view.data, 1, &size, owner, nullptr, type)
        .cast(nb::rv_policy::reference);
  }
  return nb::ndarray<nb::array_api>(view.data, 1, &size, owner, nullptr, type,
                                    nb::device::cuda::value, view.device.index)
      .cast(nb::rv_policy::reference);
}

}  // namespace gradcoord::python
