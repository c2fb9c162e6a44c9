#include "arrays.h"

#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <span>
#include <tuple>
#include <utility>

#include "gradcoord/core/text.h"
#include "gradcoord/kernels/cuda_backend.h"
#include "torch_tensors.h"

namespace gradcoord::python {
namespace {

// Names an array in a message, which is built only if it is needed.
struct Label {
  const char* what;
  const std::string* name = nullptr;

  [[noreturn]] void Refuse(const std::string& problem) const {
    RaiseArgument(what + (name != nullptr ? " of " + Quote(*name) : "") + " " + problem);
  }
};

// The two structures that a DLPack capsule may hold. nanobind keeps its own copies private. Left to
// itself it would write to a copy, or to an array that does not say that it can be written, and
// would ask for no stream.
struct OldTensor {
  nb::dlpack::dltensor tensor;
  void* context;
  void* deleter;
};

struct VersionedTensor {
  static constexpr uint64_t kReadOnly = 1;
  static constexpr uint64_t kCopied = 2;

  uint32_t version[2];
  void* context;
  void* deleter;
  uint64_t flags;
};

// What a capsule says of itself. Importing it uses it up, so this comes first.
struct Contents {
  explicit Contents(nb::handle capsule) {
    const auto find = [&](const char* name) {
      const bool holds = PyCapsule_IsValid(capsule.ptr(), name) != 0;
      return holds ? PyCapsule_GetPointer(capsule.ptr(), name) : nullptr;
    };
    if (const auto* old = static_cast<const OldTensor*>(find("dltensor"))) {
      deleter = old->deleter;
    } else if (const auto* held = static_cast<const VersionedTensor*>(find("dltensor_versioned"))) {
      deleter = held->deleter;
      flags = held->flags;
    }
  }

  void* deleter = nullptr;        // Each library has its own.
  std::optional<uint64_t> flags;  // Before version 1 there were none.
};

// The package gives torch's tensors as bare capsules, for speed. A user may give anyone's.
bool IsTorchs(const Contents& contents) {
  static void* torchs = nullptr;  // The GIL guards it.
  if (torchs == nullptr) torchs = Contents(FromPackage("torch_capsule")()).deleter;
  return torchs != nullptr && contents.deleter == torchs;
}

// Returns what `call` does, or nothing if it raises, as a producer does for what it lacks.
template <typename Call>
auto Attempt(const Call& call) -> decltype(call()) {
  try {
    return call();
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return {};
  }
}

bool SaysItIsOnGpu(nb::handle object) {
  return Attempt([&] {
    const nb::object type = object.attr("__dlpack_device__")()[0];
    return type.equal(nb::int_(nb::device::cuda::value));
  });
}

// Asks for a capsule with flags, and then for any. A GPU's is to be ready on the default stream.
nb::object Export(nb::handle object, bool on_gpu) {
  constexpr int kDefaultStream = 1;
  const nb::object stream = on_gpu ? nb::object(nb::int_(kDefaultStream)) : nb::none();
  const auto ask = [&](auto... more) {
    return Attempt([&] { return object.attr("__dlpack__")(nb::arg("stream") = stream, more...); });
  };
  const nb::object capsule = ask(nb::arg("max_version") = nb::make_tuple(1, 0));
  return capsule.is_valid() ? capsule : ask();
}

// For nanobind, which knows more ways to get at an object's memory, though they promise nothing.
// It would crash on a buffer without strides, such as ctypes gives, and a view supplies them.
nb::object Fallback(nb::handle object) {
  if (PyObject* view = PyMemoryView_FromObject(object.ptr())) return nb::steal(view);
  PyErr_Clear();
  return nb::borrow(object);
}

// Whether it is read-only by one of the older protocols, which NumPy 1 and CuPy 13 rely on. The
// answer counts only if it is about the same memory.
std::optional<bool> IsReadOnlyOtherwise(nb::handle object, const Array& array) {
  const auto is_same = [&](const void* data) { return data == array.data() || array.size() == 0; };
  if (Py_buffer buffer; PyObject_GetBuffer(object.ptr(), &buffer, PyBUF_FULL_RO) == 0) {
    const bool same = is_same(buffer.buf);
    const bool read_only = buffer.readonly != 0;
    PyBuffer_Release(&buffer);
    if (same) return read_only;
  }
  PyErr_Clear();
  for (const char* protocol : {"__cuda_array_interface__", "__array_interface__"}) {
    const auto answer = Attempt([&]() -> std::optional<bool> {
      const nb::object data = object.attr(protocol)["data"];
      const nb::object address = data[0];
      if (!is_same(PyLong_AsVoidPtr(nb::int_(address).ptr()))) return std::nullopt;
      const nb::object read_only = data[1];
      return static_cast<bool>(nb::bool_(read_only));
    });
    if (answer) return answer;
  }
  return std::nullopt;
}

// Silence is no consent: libraries of immutable arrays share one buffer among several of them.
void RequireWritable(nb::handle object, const Array& array, std::optional<uint64_t> flags,
                     const Label& label) {
  const char* problem = nullptr;
  if (flags) {
    if ((*flags & VersionedTensor::kCopied) != 0) problem = "is shared only as a copy";
    if ((*flags & VersionedTensor::kReadOnly) != 0) problem = "is read-only";
  } else if (const std::optional<bool> read_only = IsReadOnlyOtherwise(object, array)) {
    if (*read_only) problem = "is read-only";
  } else {
    problem = "may be read-only, as its library does not say that it can be written";
  }
  if (problem == nullptr) return;
  label.Refuse(std::string{problem} +
               ", and this call writes to it. Give a copy that can be written, as numpy.array "
               "makes, or have the call only read it");
}

// The array may be read, or written if that was asked, on torch's stream or else the default one.
Imported Import(nb::handle object, bool written, const Label& label) {
  const bool bare = PyCapsule_CheckExact(object.ptr());
  const bool on_gpu = !bare && SaysItIsOnGpu(object);
  const nb::object capsule = bare ? nb::borrow(object) : Export(object, on_gpu);
  const Contents contents(capsule);
  Imported imported{.is_torchs = bare && IsTorchs(contents)};
  if (!nb::try_cast(capsule.is_valid() ? capsule : Fallback(object), imported.array, false)) {
    label.Refuse("is of type " + Printable(nb::inst_name(object).c_str(), 80) +
                 ", and DLPack cannot share it. Give a NumPy or torch array of floats, in this "
                 "machine's byte order");
  }
  if (imported.is_torchs) return imported;
  if (written) RequireWritable(object, imported.array, contents.flags, label);
  if (imported.array.device_type() == nb::device::cuda::value && !(on_gpu && capsule.is_valid())) {
    label.Refuse(
        "is on a GPU, and its stream is unknown. Give an array that has __dlpack_device__, and "
        "whose __dlpack__ takes a `stream`");
  }
  return imported;
}

std::string TypeName(nb::dlpack::dtype type) {
  // By DLPack's type code.
  constexpr const char* kNames[] = {"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
  const std::string bits = std::to_string(type.bits);
  if (type.code >= std::size(kNames)) return "another type of " + bits + " bits";
  return kNames[type.code] + (type == nb::dtype<bool>() ? "" : bits);
}

DType TypeOf(const Array& array, const Label& label) {
  const nb::dlpack::dtype type = array.dtype();
  if (const std::optional<DType> found = FloatType(type)) return *found;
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

// The streams that order the work on one call's arrays.
class Streams {
 public:
  // torch's capsules are made with no wait. Others were made ready on the default stream.
  TensorView Place(const Imported& imported, const Label& label) {
    const Array& array = imported.array;
    // Whether it may be written was settled by Import.
    TensorView view{const_cast<void*>(array.data()), static_cast<int64_t>(array.size()),
                    TypeOf(array, label), DeviceOf(array, label)};
    if (view.device.type != DeviceType::kCuda || !imported.is_torchs) return view;
    const auto [entry, is_new] = torch_.try_emplace(view.device.index);
    if (is_new) {
      entry->second = PyLong_AsVoidPtr(FromPackage("torch_stream")(view.device.index).ptr());
    }
    view.stream = entry->second;
    return view;
  }

 private:
  std::unordered_map<int, void*> torch_;
};

[[noreturn]] void RefuseOrder(const Label& label, const std::string& reason = "") {
  label.Refuse("is not contiguous" + reason +
               ". Give a copy made by contiguous() or numpy.ascontiguousarray");
}

// `sizes` has the gradients that are not row-major.
void CheckPadding(const Layout& layout,
                  const std::unordered_map<std::string_view, int64_t>& sizes) {
  for (const Shard& shard : layout.shards()) {
    const auto size = sizes.find(shard.name);
    if (size != sizes.end() && std::min(size->second, Slots(shard)) > OwnedElements(shard)) {
      RefuseOrder({"the gradient", &shard.name}, ", so its padding is not at its end");
    }
  }
}

// Reading one element back waits for the default stream. A device that fails here has failed the
// call already, or will fail its owner's next one.
void Await(std::unordered_map<int, TensorView> by_device) {
  if (by_device.empty()) return;
  const WithoutGil released;
  std::unique_ptr<kernels::CudaBackend> gpu;
  if (kernels::MakeCudaBackend(gpu)) return;
  for (auto& [device, view] : by_device) {
    view.size = 1;
    double element = 0;
    std::ignore = gpu->CopyToHost(view, &element);
  }
}

}  // namespace

Gradients::Gradients(std::vector<std::string> names, const nb::list& arrays,
                     const std::optional<nb::list>& outs, Use use, const Layout* layout)
    : names_(std::move(names)) {
  arrays_.reserve(names_.size() * (outs ? 2 : 1));
  present_.reserve(names_.size());
  std::unordered_map<std::string_view, int64_t> permuted;
  Streams streams;
  const auto place = [&](const Imported& imported, const Label& label) {
    const TensorView view = streams.Place(imported, label);
    const bool queued = use != Use::kRead && view.device.type == DeviceType::kCuda && view.size > 0;
    if (queued && !imported.is_torchs) awaited_.try_emplace(view.device.index, view);
    return view;
  };
  for (size_t i = 0; i < names_.size(); ++i) {
    const nb::object object = arrays[i];
    if (object.is_none()) {
      if (use == Use::kAdd) all_.push_back({names_[i]});
      continue;
    }
    nb::object out = nb::none();
    if (outs) out = (*outs)[i];
    const Label label{"the gradient", &names_[i]};
    const Imported& source =
        arrays_.emplace_back(Import(object, use == Use::kWrite && out.is_none(), label));
    const Array& array = source.array;
    Gradient& gradient = present_.emplace_back(
        Gradient{.name = names_[i], .values = place(source, label), .write = use == Use::kWrite});
    if (!IsRowMajor(array)) {
      if (use == Use::kAdd || !IsDense(array)) RefuseOrder(label);
      permuted.emplace(names_[i], gradient.values.size);
      for (const auto& [stride, length] : Axes(array)) {
        gradient.order = static_cast<uint32_t>(sketch::Mix(gradient.order + stride)) | 1;
      }
    }
    if (use == Use::kAdd) all_.push_back({names_[i], gradient.values});
    if (out.is_none()) continue;

    const Label out_label{"the `out` buffer", &names_[i]};
    gradient.out = place(arrays_.emplace_back(Import(out, true, out_label)), out_label);
    const Array& target = arrays_.back().array;
    if (!(IsRowMajor(array) && IsRowMajor(target)) && Axes(array) != Axes(target)) {
      out_label.Refuse("is not laid out as its gradient is. Make it with empty_like");
    }
  }
  if (layout != nullptr && !permuted.empty()) CheckPadding(*layout, permuted);
}

std::unique_ptr<Gradients> Gradients::OfTorch(const nb::list& names, const nb::list& tensors,
                                              bool write) {
  // Copies, since another thread could change the lists while the step runs.
  const nb::tuple own_names(names);
  const nb::tuple own_tensors(tensors);
  std::unique_ptr<Gradients> made(new Gradients);
  made->present_.reserve(own_tensors.size());
  TorchTensors torch;
  size_t next = 0;
  for (const nb::handle tensor : own_tensors) {
    const size_t i = next++;
    if (tensor.is_none()) continue;
    const std::optional<TensorView> view = torch.View(tensor);
    if (!view) return nullptr;
    made->present_.push_back(
        {.name = nb::cast<std::string_view>(own_names[i]), .values = *view, .write = write});
  }
  made->owners_ = torch.TakeOwners();
  made->owners_.push_back(own_names);
  return made;
}

void Gradients::SetRows(const std::string& name, const Rows& rows, int64_t row_length) {
  const auto found = std::ranges::find(present_, name, &Gradient::name);
  if (found == present_.end()) return;
  found->row_length = row_length;
  found->rows = {rows_.emplace_back(rows).data(), rows.size()};
}

Gradients::~Gradients() { Await(std::move(awaited_)); }

void AddToBalance(Balance& balance, const std::string& name, nb::handle array, int64_t first,
                  double share) {
  const Label label{"the gradient", &name};
  const Imported imported = Import(array, false, label);
  if (!IsRowMajor(imported.array)) RefuseOrder(label);
  const TensorView view = Streams().Place(imported, label);
  Blocking([&] { return balance.Add(name, view, first, share); });
  if (kernels::IsOnGpu(view) && view.size > 0 && !imported.is_torchs) {
    Await({{view.device.index, view}});
  }
}

LossTotals SumTerms(nb::handle values, nb::handle normalizers, nb::handle valid) {
  std::vector<Imported> arrays;
  const auto import = [&](nb::handle object, const Label& label) -> const Imported& {
    const Array& array = arrays.emplace_back(Import(object, false, label)).array;
    if (!IsRowMajor(array)) RefuseOrder(label);
    if (!std::ranges::equal(ShapeOf(array), ShapeOf(arrays.front().array))) {
      label.Refuse("has the shape " + FormatShape(ShapeOf(array)) + ", and `values` has " +
                   FormatShape(ShapeOf(arrays.front().array)));
    }
    return arrays.back();
  };
  Streams streams;
  const auto view = [&](nb::handle object, const Label& label) {
    return streams.Place(import(object, label), label);
  };
  LossTerms terms{view(values, {"`values`"})};
  if (!normalizers.is_none()) terms.normalizers = view(normalizers, {"`normalizers`"});
  if (!valid.is_none()) {
    const Label label{"`valid`"};
    const Array& mask = import(valid, label).array;
    if (mask.dtype() != nb::dtype<bool>() && mask.dtype() != nb::dtype<uint8_t>()) {
      label.Refuse("is " + TypeName(mask.dtype()) + "; it must be bool or uint8");
    }
    terms.valid = {static_cast<const uint8_t*>(mask.data()), static_cast<int64_t>(mask.size()),
                   DeviceOf(mask, label)};
  }
  return Blocking([&] { return ReduceTerms(terms); });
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
