// Steps that are queued on a GPU's stream, and torch's tensors by the quick way.

#include <nanobind/stl/unique_ptr.h>

#include <algorithm>
#include <bit>
#include <cstdint>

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

// The number, unless it has an address on the device.
template <typename Number>
Late<Number> LateOf(Number number, uintptr_t address) {
  if (address == 0) return number;
  return std::bit_cast<const Number*>(address);
}

void BindLoss(nb::module_& module) {
  nb::class_<QueuedLoss>(module, "QueuedLoss")
      .def(nb::init<>())
      .def_rw("totals", &QueuedLoss::totals)
      .def("add_microbatch",
           [](QueuedLoss& loss, int64_t number, double loss_sum, double weight, int64_t count,
              const std::vector<uintptr_t>& addresses, std::string term) {
             loss.microbatches.push_back({LateOf(loss_sum, addresses.at(0)),
                                          LateOf(weight, addresses.at(1)),
                                          LateOf(count, addresses.at(2)), number, std::move(term)});
           })
      .def("add_activations",
           [](QueuedLoss& loss, uintptr_t address, int64_t microbatch, int stage) {
             loss.activations.push_back({LateOf(0.0, address), microbatch, stage});
           })
      .def("add_condition",
           [](QueuedLoss& loss, uintptr_t address, double expected, std::string problem) {
             loss.conditions.push_back({LateOf(0.0, address), expected, std::move(problem)});
           });
}

PendingStep QueueClip(Layout& layout, const Gradients& gradients, const StepSettings& settings,
                      nb::handle scalars) {
  const QueueOptions options{ScalarsView(scalars)};
  const Turn turn(&layout, "layout");
  return Blocking([&] { return layout.ClipAsync(gradients.present(), settings, options); });
}

PendingStep QueueFinish(Layout& layout, const Gradients& gradients, const QueuedLoss& loss,
                        const StepSettings& settings, nb::handle scalars, bool fused) {
  const QueueOptions options{ScalarsView(scalars), fused};
  const Turn turn(&layout, "layout");
  return Blocking(
      [&] { return layout.FinishStepAsync(gradients.present(), loss, settings, options); });
}

}  // namespace

void BindQueued(nb::module_& module) {
  BindLoss(module);
  nb::class_<PendingStep>(module, "PendingStep")
      .def("ready", &PendingStep::ready)
      .def("wait",
           [](const PendingStep& step) { return ToTuple(Blocking([&] { return step.Wait(); })); })
      .def("cancel", &PendingStep::Cancel);
  nb::borrow<nb::class_<Layout>>(nb::type<Layout>())
      .def("clip_async", &QueueClip)
      .def("finish_async", &QueueFinish);
  module.def("torch_gradients", &Gradients::OfTorch,
             nb::sig("def torch_gradients(names: list, tensors: list, write: bool, /) -> "
                     "Gradients | None"));
  nb::borrow<nb::class_<Gradients>>(nb::type<Gradients>())
      .def("samples", &Samples)
      .def("overlap", &Overlap);
  nb::borrow<nb::class_<LoneStep>>(nb::type<LoneStep>()).def("clip_async", &ClipAlone);
}

}  // namespace gradcoord::python
