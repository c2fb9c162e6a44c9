// Settings, loss totals, gradients, and the steps that take them.

#include <cmath>

#include "bindings.h"
#include "gradcoord/kernels/threads.h"
#include "gradcoord/proto/convert.h"
#include "gradcoord/worker/lone_step.h"
#include "gradcoord/worker/threads.h"

namespace gradcoord::python {
namespace {

struct BoundLoneStep {
  explicit BoundLoneStep(int threads) : step(threads) {}

  LoneStep step;
  bool busy = false;
};

void Merge(LossTotals& totals, const LossTotals& more) {
  LossTotals sum = totals;
  sum.Add(more);
  if (auto problem = CheckLoss(sum)) RaiseArgument(*problem);
  totals = sum;
}

void BindTotals(nb::module_& module) {
  nb::class_<LossTotals>(module, "Totals")
      .def(nb::init<>())
      .def("add",
           [](LossTotals& totals, double loss_sum, double weight, int64_t count) {
             if (auto problem = CheckLoss(weight, count)) RaiseArgument(*problem);
             LossTotals more;
             more.Add(loss_sum, weight, count);
             Merge(totals, more);
           })
      .def(
          "add_terms",
          [](LossTotals& totals, nb::handle values, nb::handle normalizers, nb::handle valid) {
            const Terms terms(values, normalizers, valid);
            Merge(totals, Blocking([&] { return ReduceTerms(terms.view()); }));
          },
          nb::arg("values").none(), nb::arg("normalizers").none(), nb::arg("valid").none())
      .def("merge", &Merge)
      .def_prop_ro("loss_sum", [](const LossTotals& totals) { return totals.sum.ToDouble(); })
      .def_prop_ro("weight", [](const LossTotals& totals) { return totals.weight.ToDouble(); })
      .def_prop_ro("count",
                   [](const LossTotals& totals) { return static_cast<int64_t>(totals.count); })
      .def("to_bytes",
           [](const LossTotals& totals) {
             v1::Loss message;
             proto::Encode(totals, message);
             const std::string bytes = message.SerializeAsString();
             return nb::bytes(bytes.data(), bytes.size());
           })
      .def("add_bytes", [](LossTotals& totals, const nb::bytes& bytes) {
        v1::Loss message;
        LossTotals more;
        if (!message.ParseFromString(FromBytes(bytes)) || proto::AddTo(message, more)) {
          RaiseArgument("these bytes are not loss totals");
        }
        Merge(totals, more);
      });
}

// A method of BoundLayout that runs `call(layout, arguments...)`.
template <typename... Arguments, typename Call>
auto Step(Call call) {
  return [call](BoundLayout& bound, const Gradients& gradients, Arguments... arguments) {
    const Turn turn(bound.busy, "layout");
    return ToTuple(
        Blocking([&] { return (bound.layout.*call)(gradients.present(), arguments...); }));
  };
}

void BindLayout(nb::module_& module) {
  nb::class_<BoundLayout>(module, "Layout")
      .def("measure", Step<const StepSettings&>(&Layout::Measure))
      .def("clip", Step<const StepSettings&>(&Layout::Clip))
      // The totals are copied, since another thread could add to them meanwhile.
      .def("finish", Step<LossTotals, const StepSettings&>(&Layout::FinishTotals))
      .def("save",
           [](const BoundLayout& bound, const nb::bytes& path) {
             const std::string name = FromBytes(path);
             Blocking([&] { return bound.layout.Save(name); });
           })
      .def("shards", [](const BoundLayout& bound) {
        nb::list shards;
        for (const Shard& shard : bound.layout.shards()) {
          shards.append(nb::make_tuple(shard.name, nb::tuple(nb::cast(shard.shape)),
                                       shard.shard_rank, shard.shard_world, shard.replicas,
                                       shard.elements, shard.frozen));
        }
        return shards;
      });
}

}  // namespace

BoundLayout::BoundLayout(Layout declared) : layout(std::move(declared)) {
  for (const Shard& shard : layout.shards()) {
    if (Slots(shard) > OwnedElements(shard)) padded.emplace(shard.name, OwnedElements(shard));
  }
}

nb::tuple ToTuple(const StepResult& r) {
  return nb::make_tuple(r.norm, r.maximum, r.coefficient, r.clipped, r.finite, r.nonfinite_ranks,
                        r.nonfinite_partition, r.loss, r.loss_sum, r.weight, r.count,
                        r.microbatches, std::ldexp(r.factor.mantissa, r.factor.exponent),
                        r.warning);
}

void BindSteps(nb::module_& module) {
  nb::enum_<ReplicaCheck>(module, "ReplicaCheck")
      .value("error", ReplicaCheck::kError)
      .value("warn", ReplicaCheck::kWarn)
      .value("off", ReplicaCheck::kOff);
  nb::enum_<Use>(module, "Use")
      .value("read", Use::kRead)
      .value("write", Use::kWrite)
      .value("add", Use::kAdd);

  nb::class_<StepSettings>(module, "Settings")
      .def(
          "__init__",
          [](StepSettings* self, std::optional<double> max_norm, double epsilon, double loss_scale,
             int loss_replicas, std::optional<int64_t> step, ReplicaCheck check, double tolerance,
             std::optional<int64_t> divisor) {
            new (self) StepSettings{max_norm, epsilon, loss_scale, loss_replicas,
                                    step,     check,   tolerance,  divisor};
          },
          nb::arg("max_norm").none(), nb::arg("epsilon"), nb::arg("loss_scale"),
          nb::arg("loss_replicas"), nb::arg("step").none(), nb::arg("replica_check"),
          nb::arg("replica_tolerance"), nb::arg("divisor").none());

  BindTotals(module);
  BindLayout(module);

  nb::class_<Gradients>(module, "Gradients")
      .def(
          "__init__",
          [](Gradients* self, std::vector<std::string> names, const nb::list& arrays,
             const std::optional<nb::list>& outs, Use use, const BoundLayout* layout) {
            new (self) Gradients(std::move(names), arrays, outs, use,
                                 layout != nullptr ? &layout->padded : nullptr);
          },
          nb::arg("names"), nb::arg("arrays"), nb::arg("outs").none(), nb::arg("use"),
          nb::arg("layout").none());

  nb::class_<BoundLoneStep>(module, "LoneStep")
      .def(nb::init<int>())
      .def("clip", [](BoundLoneStep& bound, const Gradients& gradients,
                      const StepSettings& settings) {
        const Turn turn(bound.busy, "thread's gradcoord.clip");
        return ToTuple(Blocking([&] { return bound.step.Clip(gradients.present(), settings); }));
      });
  module.def("threads_override", [] { return Check(ThreadsOverride(ErrorKind::kArgument)); });
  module.def("thread_share", [](int ranks) { return kernels::ThreadShare(ranks, ranks); });
}

}  // namespace gradcoord::python
