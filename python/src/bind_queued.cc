// Steps that are queued on a GPU's stream, and torch's tensors by the quick way.

#include <nanobind/stl/unique_ptr.h>

#include <algorithm>

#include "bindings.h"
#include "gradcoord/kernels/extents.h"
#include "gradcoord/worker/lone_step.h"
#include "torch_tensors.h"

namespace gradcoord::python {
namespace {

// The place among them of the first gradient of each type and device.
std::vector<size_t> Samples(const Gradients& gradients) {
  const std::vector<Gradient>& all = gradients.present();
  std::vector<size_t> samples;
  for (size_t i = 0; i < all.size(); ++i) {
    const auto is_alike = [&](size_t sample) {
      return all[sample].values.dtype == all[i].values.dtype &&
             all[sample].values.device == all[i].values.device;
    };
    if (std::ranges::none_of(samples, is_alike)) samples.push_back(i);
  }
  return samples;
}

bool Overlap(const Gradients& gradients) {
  thread_local kernels::Extents extents;
  extents.Clear();
  for (const Gradient& gradient : gradients.present()) extents.Add(gradient.values, 0);
  return extents.FindOverlap().has_value();
}

TensorView ScalarsView(nb::handle tensor) {
  const std::optional<TensorView> view = TorchTensors().View(tensor);
  if (!view) RaiseArgument("a queued step's scalars must be a plain tensor of torch's");
  return *view;
}

bool ClipAlone(LoneStep& step, const Gradients& gradients, const StepSettings& settings,
               nb::handle scalars) {
  const TensorView view = ScalarsView(scalars);
  const Turn turn(&step, "thread's gradcoord.clip");
  return Blocking([&] { return step.ClipAsync(gradients.present(), settings, view); });
}

}  // namespace

void BindQueued(nb::module_& module) {
  module.def("torch_gradients", &Gradients::OfTorch,
             nb::sig("def torch_gradients(names: list, tensors: list, write: bool, /) -> "
                     "Gradients | None"));
  nb::borrow<nb::class_<Gradients>>(nb::type<Gradients>())
      .def("samples", &Samples)
      .def("overlap", &Overlap);
  nb::borrow<nb::class_<LoneStep>>(nb::type<LoneStep>()).def("clip_async", &ClipAlone);
}

}  // namespace gradcoord::python
