// The accumulator, with its calls back into Python and the arrays on its memory.

#include "bindings.h"
#include "gradcoord/client/status.h"
#include "gradcoord/worker/lone_step.h"

namespace gradcoord::python {
namespace {

using Specs = std::vector<TensorSpec>;

// Runs a function of the package's, which returns a string in place of raising.
template <typename Call>
absl::Status CallBack(const Call& call) {
  return WithGil([&] {
    std::string problem;
    try {
      if (!nb::try_cast(call(), problem)) return absl::OkStatus();
    } catch (const nb::python_error& error) {
      problem = error.what();
    }
    return ToStatus({ErrorKind::kArgument, problem});
  });
}

class BoundAccumulator {
 public:
  BoundAccumulator(const Specs& tensors, const AccumulatorOptions& options)
      : accumulator_(Check(Accumulator::Create(tensors, options, Check(LoneThreads())))) {}

  // The collector cannot see `reduce` here, so it must not refer to this object's owner strongly.
  BoundAccumulator(const Layout& layout, const AccumulatorOptions& options,
                   const std::optional<nb::callable>& reduce, const Specs& inputs,
                   bool sync_on_last, BalanceCheck check)
      : accumulator_(Check(
            Accumulator::Create(layout, options, Reduction(reduce, inputs, sync_on_last, check)))),
        in_use_(&layout) {}

  TermWeights AnnounceWeights(const TermWeights& weights) {
    const Turn turn = Begin();
    return Blocking([&] { return accumulator_.AnnounceWeights(weights); });
  }

  std::optional<nb::tuple> Step(const Gradients& gradients, const LossTotals& loss) {
    const Turn turn = Begin();
    return ToWindow(
        Blocking([&, totals = loss] { return accumulator_.StepTotals(gradients.all(), totals); }));
  }

  nb::tuple BackwardSum(double loss_sum, double weight, int64_t count, nb::handle backward) {
    const Turn turn = Begin();
    nb::object kept;
    const auto run = [&](double seed) -> absl::StatusOr<std::span<const NamedTensor>> {
      const Gradients* gradients = nullptr;
      absl::Status status = CallBack([&] {
        kept = backward(seed);
        nb::try_cast(kept, gradients);
        return kept;
      });
      if (!status.ok()) return status;
      return gradients->all();
    };
    const LocalLoss loss{loss_sum, weight, count};
    const BackwardResult r = Blocking([&] { return accumulator_.BackwardSum(loss, run); });
    return nb::make_tuple(r.loss_sum, r.weight, r.ran, r.mean, ToWindow(r.window));
  }

  std::optional<nb::tuple> Flush() {
    const Turn turn = Begin();
    return ToWindow(Blocking([&] { return accumulator_.Flush(); }));
  }

  void Reset() {
    const Turn turn = Begin();
    accumulator_.Reset();
  }

  void Save(const std::filesystem::path& path) {
    const Turn turn = Begin();
    Blocking([&] { return accumulator_.Save(path); });
  }

  void Restore(const std::filesystem::path& path) {
    const Turn turn = Begin();
    Blocking([&] { return accumulator_.Restore(path); });
  }

  int64_t microbatches() const { return accumulator_.microbatches(); }

  nb::tuple stats() const { return ToTuple(accumulator_.stats()); }

  nb::list gpu_streams() const {
    nb::list streams;
    for (const auto& [device, stream] : accumulator_.gpu_places()) {
      streams.append(nb::make_tuple(device.index, reinterpret_cast<uintptr_t>(stream)));
    }
    return streams;
  }

 private:
  Turn Begin() const { return {in_use_, "accumulator, or its layout,"}; }

  std::optional<TensorReduction> Reduction(const std::optional<nb::callable>& reduce,
                                           const Specs& inputs, bool sync_on_last,
                                           BalanceCheck check) const {
    if (!reduce) return std::nullopt;
    const auto run = [this, call = *reduce](auto local, auto shards) {
      return CallBack([&] { return call(ToList(local), ToList(shards)); });
    };
    return TensorReduction{inputs, run, sync_on_last, check};
  }

  nb::object View(const TensorView& view) const { return ToArray(view, accumulator_.Hold(view)); }

  nb::list ToList(std::span<const TensorView> views) const {
    nb::list list;
    for (const TensorView& view : views) list.append(View(view));
    return list;
  }

  std::optional<nb::tuple> ToWindow(const std::optional<WindowResult>& result) const {
    if (!result) return std::nullopt;
    nb::dict gradients;
    for (const auto& [name, values] : result->gradients) {
      gradients[nb::str(name.data(), name.size())] = values ? View(*values) : nb::none();
    }
    return nb::make_tuple(ToTuple(*result), gradients);
  }

  Accumulator accumulator_;
  const void* in_use_ = this;  // What its calls take turns on.
};

}  // namespace

void BindAccumulator(nb::module_& module) {
  nb::enum_<Normalize>(module, "Normalize")
      .value("weight", Normalize::kWeight)
      .value("steps", Normalize::kSteps)
      .value("none", Normalize::kNone);
  nb::class_<TensorSpec>(module, "TensorSpec").def(nb::init<std::string, int64_t>());

  nb::class_<AccumulatorOptions>(module, "AccumulatorOptions")
      .def("__init__", [](AccumulatorOptions* self, int64_t steps, Normalize normalize,
                          bool float64, const StepSettings& settings) {
        const DType dtype = float64 ? DType::kFloat64 : DType::kFloat32;
        new (self) AccumulatorOptions{steps, normalize, dtype, settings};
        self->follow_gradients = true;
      });

  nb::class_<BoundAccumulator>(module, "Accumulator")
      .def(nb::init<const Specs&, const AccumulatorOptions&>())
      .def(nb::init<const Layout&, const AccumulatorOptions&, const std::optional<nb::callable>&,
                    const Specs&, bool, BalanceCheck>(),
           nb::keep_alive<1, 2>())
      .def("announce_weights", &BoundAccumulator::AnnounceWeights)
      .def("step", &BoundAccumulator::Step)
      .def("backward_sum", &BoundAccumulator::BackwardSum)
      .def("flush", &BoundAccumulator::Flush)
      .def("reset", &BoundAccumulator::Reset)
      .def("save", &BoundAccumulator::Save)
      .def("restore", &BoundAccumulator::Restore)
      .def("microbatches", &BoundAccumulator::microbatches)
      .def("gpu_streams", &BoundAccumulator::gpu_streams)
      .def("stats", &BoundAccumulator::stats);
}

}  // namespace gradcoord::python
