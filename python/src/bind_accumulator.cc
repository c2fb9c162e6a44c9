#include <nanobind/stl/pair.h>

#include "bindings.h"
#include "gradcoord/client/status.h"

namespace gradcoord::python {
namespace {

using Sizes = std::vector<std::pair<std::string, int64_t>>;

std::vector<TensorSpec> ToSpecs(const Sizes& sizes) {
  std::vector<TensorSpec> specs;
  specs.reserve(sizes.size());
  for (const auto& [name, elements] : sizes) specs.push_back({name, elements});
  return specs;
}

// Runs a function of the package's, which returns a string in place of raising.
template <typename Call>
absl::Status CallBack(const Call& call) {
  const WithGil held;
  std::string problem;
  try {
    const nb::object result = call();
    if (!nb::try_cast(result, problem)) return absl::OkStatus();
  } catch (const nb::python_error& error) {
    problem = error.what();
  }
  return ToStatus({ErrorKind::kArgument, problem});
}

class BoundAccumulator {
 public:
  BoundAccumulator(const Sizes& sizes, const AccumulatorOptions& options, int threads)
      : accumulator_(Check(Accumulator::Create(ToSpecs(sizes), options, threads))) {}

  BoundAccumulator(BoundLayout& layout, const AccumulatorOptions& options,
                   const std::optional<Sizes>& inputs, bool sync_on_last)
      : accumulator_(
            Check(Accumulator::Create(layout.layout, options, Reduction(inputs, sync_on_last)))),
        busy_(&layout.busy) {}

  // `reduce` comes with each call, so that no Python object is held here out of the collector's
  // sight.
  nb::object Step(const Gradients& gradients, const LossTotals& loss, nb::handle reduce) {
    const Turn turn = Begin(reduce);
    return ToWindow(
        Blocking([&, totals = loss] { return accumulator_.StepTotals(gradients.all(), totals); }));
  }

  nb::tuple BackwardSum(double loss_sum, double weight, int64_t count, nb::handle backward,
                        nb::handle reduce) {
    const Turn turn = Begin(reduce);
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
    const BackwardResult result = Blocking([&] {
      return accumulator_.BackwardSum({loss_sum, weight, count}, run);
    });
    return nb::make_tuple(result.loss_sum, result.weight, result.ran, result.mean,
                          ToWindow(result.window));
  }

  nb::object Flush(nb::handle reduce) {
    const Turn turn = Begin(reduce);
    return ToWindow(Blocking([&] { return accumulator_.Flush(); }));
  }

  void Reset() {
    const Turn turn = Begin({});
    accumulator_.Reset();
  }

  void Save(const nb::bytes& path) {
    const Turn turn = Begin({});
    const std::string name = FromBytes(path);
    Blocking([&] { return accumulator_.Save(name); });
  }

  void Restore(const nb::bytes& path) {
    const Turn turn = Begin({});
    const std::string name = FromBytes(path);
    Blocking([&] { return accumulator_.Restore(name); });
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
  Turn Begin(nb::handle reduce) {
    if (!*busy_) reduce_ = reduce;
    return {*busy_, "accumulator, or its layout,"};
  }

  std::optional<TensorReduction> Reduction(const std::optional<Sizes>& inputs, bool sync_on_last) {
    if (!inputs) return std::nullopt;
    const auto reduce = [this](std::span<const TensorView> local,
                               std::span<const TensorView> shards) {
      return CallBack([&] { return reduce_(ToList(local), ToList(shards)); });
    };
    return TensorReduction{ToSpecs(*inputs), reduce, sync_on_last};
  }

  nb::object View(const TensorView& view) const { return ToArray(view, accumulator_.Hold(view)); }

  nb::list ToList(std::span<const TensorView> views) const {
    nb::list list;
    for (const TensorView& view : views) list.append(View(view));
    return list;
  }

  nb::object ToWindow(const std::optional<WindowResult>& result) const {
    if (!result) return nb::none();
    nb::dict gradients;
    for (const auto& [name, values] : result->gradients) {
      gradients[nb::str(name.data(), name.size())] = values ? View(*values) : nb::none();
    }
    return nb::make_tuple(ToTuple(*result), gradients);
  }

  Accumulator accumulator_;
  bool own_busy_ = false;
  bool* busy_ = &own_busy_;
  nb::handle reduce_;
};

}  // namespace

void BindAccumulator(nb::module_& module) {
  nb::enum_<Normalize>(module, "Normalize")
      .value("weight", Normalize::kWeight)
      .value("steps", Normalize::kSteps)
      .value("none", Normalize::kNone);

  nb::class_<AccumulatorOptions>(module, "AccumulatorOptions")
      .def("__init__", [](AccumulatorOptions* self, int64_t steps, Normalize normalize,
                          bool float64, const StepSettings& settings) {
        new (self) AccumulatorOptions{.steps = steps,
                                      .normalize = normalize,
                                      .dtype = float64 ? DType::kFloat64 : DType::kFloat32,
                                      .settings = settings,
                                      .follow_gradients = true};
      });

  nb::class_<BoundAccumulator>(module, "Accumulator")
      .def(nb::init<const Sizes&, const AccumulatorOptions&, int>())
      .def(nb::init<BoundLayout&, const AccumulatorOptions&, const std::optional<Sizes>&, bool>(),
           nb::arg("layout"), nb::arg("options"), nb::arg("inputs").none(), nb::arg("sync_on_last"),
           nb::keep_alive<1, 2>())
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
