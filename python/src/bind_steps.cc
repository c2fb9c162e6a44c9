// Settings, loss totals, gradients, and the steps that take them.

#include <nanobind/stl/shared_ptr.h>

#include <array>
#include <cmath>

#include "bindings.h"
#include "gradcoord/core/text.h"
#include "gradcoord/proto/convert.h"
#include "gradcoord/worker/lone_step.h"

namespace gradcoord::python {
namespace {

using nb::literals::operator""_a;

void Merge(LossTotals& totals, const LossTotals& more) {
  LossTotals sum = totals;
  sum.Add(more);
  if (auto problem = CheckLoss(sum)) RaiseArgument(*problem);
  totals = sum;
}

void AddLossTerm(LossTotals& totals, const std::string& term, double loss_sum, double weight,
                 int64_t count) {
  if (auto problem = CheckLoss(weight, count)) {
    RaiseArgument((term.empty() ? "" : "in term " + Quote(term) + ", ") + *problem);
  }
  LossTotals more;
  more.AddTerm(term, loss_sum, weight, count);
  Merge(totals, more);
}

void AddTerms(LossTotals& totals, nb::handle values, nb::handle normalizers, nb::handle valid) {
  Merge(totals, SumTerms(values, normalizers, valid));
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
      .def("add_terms", &AddTerms, "values"_a.none(), "normalizers"_a.none(), "valid"_a.none())
      .def("add_term", &AddLossTerm)
      .def("merge", &Merge)
      .def_prop_ro("loss_sum", [](const LossTotals& totals) { return totals.sum.ToDouble(); })
      .def_prop_ro("weight", [](const LossTotals& totals) { return totals.weight.ToDouble(); })
      .def_prop_ro("count",
                   [](const LossTotals& totals) { return static_cast<int64_t>(totals.count); })
      .def("to_bytes",
           [](const LossTotals& totals) {
             v1::Loss message;
             proto::Encode(totals, message);
             return ToBytes(message.SerializeAsString());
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

// A method to bind, which runs `step` on the gradients and `Arguments`.
template <typename... Arguments, typename Class, typename Method>
auto Step(Method Class::*step, const char* what = "layout") {
  return [=](Class& self, const Gradients& gradients, Arguments... arguments) {
    const Turn turn(&self, what);
    return ToTuple(Blocking([&] { return (self.*step)(gradients.present(), arguments...); }));
  };
}

void BindBalance(nb::module_& module) {
  nb::enum_<DType>(module, "DType")
      .value("float16", DType::kFloat16)
      .value("bfloat16", DType::kBFloat16)
      .value("float32", DType::kFloat32);
  nb::class_<GradientPath>(module, "GradientPath")
      .def(nb::init<std::string, bool, std::optional<int64_t>, DType, double, double>(), "name"_a,
           "edited"_a = false, "first"_a = nb::none(), "narrowest"_a = DType::kFloat32,
           "caller_sums"_a = 1.0, "caller_may_sum"_a = 1.0);
  const nb::call_guard<WithoutGil> without_gil;
  nb::class_<Balance>(module, "Balance")
      .def("due", &Balance::Due)
      .def("add", &AddToBalance)
      .def("skip", &Balance::Skip)
      .def("clear", &Balance::Clear, without_gil);
}

void BindSettings(nb::module_& module) {
  nb::class_<NormGroup>(module, "NormGroup").def(nb::init<std::string, std::vector<std::string>>());
  nb::class_<GroupLimit>(module, "GroupLimit")
      .def(nb::init<std::string, std::optional<double>>(), "pattern"_a, "max_norm"_a.none());
  nb::class_<SkipSpikes>(module, "SkipSpikes")
      .def(nb::init<int, double, int>())
      .def("check", &CheckSkip);
  nb::class_<SpikeHistory>(module, "SpikeHistory")
      .def(nb::init<int64_t, std::vector<double>, std::vector<bool>>())
      .def_ro("steps", &SpikeHistory::steps)
      .def_ro("norms", &SpikeHistory::norms)
      .def_ro("skipped", &SpikeHistory::skipped);
  nb::class_<StepSettings>(module, "Settings")
      .def(nb::init<std::optional<double>, double, double, int, std::optional<int64_t>,
                    ReplicaCheck, double, std::optional<int64_t>>())
      .def_rw("norms", &StepSettings::norms)
      .def_rw("norms_by_partition", &StepSettings::norms_by_partition)
      .def_rw("limits", &StepSettings::limits)
      .def_rw("skip", &StepSettings::skip);
}

nb::list ShardsOf(const Layout& layout) {
  nb::list shards;
  for (const Shard& s : layout.shards()) {
    shards.append(nb::make_tuple(s.name, nb::tuple(nb::cast(s.shape)), s.shard_rank, s.shard_world,
                                 s.replicas, s.elements, s.frozen));
  }
  return shards;
}

}  // namespace

nb::tuple ToTuple(const StepResult& r) {
  nb::object origin = nb::none();
  if (r.origin) {
    constexpr std::array kPlaces = {"after_sum", "activations", "loss", "gradient"};
    const std::string& name = r.origin->parameter;
    origin = nb::module_::import_("gradcoord._values")
                 .attr("Origin")(r.origin->ranks, r.origin->microbatch,
                                 name.empty() ? std::nullopt : std::optional(name),
                                 kPlaces.at(static_cast<size_t>(r.origin->place)));
  }
  nb::dict coefficients;
  for (const GroupClip& limit : r.limits) coefficients[limit.pattern.c_str()] = limit.coefficient;
  return nb::make_tuple(r.norm, r.maximum, r.coefficient, r.clipped, r.finite, r.nonfinite_ranks,
                        r.nonfinite_partition, r.loss, r.loss_sum, r.weight, r.count,
                        r.microbatches, std::ldexp(r.factor.mantissa, r.factor.exponent), r.warning,
                        r.vetoed_by, origin, r.skipped, r.losses, r.weights, r.norms, coefficients);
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

  BindSettings(module);
  BindTotals(module);
  BindBalance(module);
  nb::class_<Gradients>(module, "Gradients")
      .def(nb::init<std::vector<std::string>, const nb::list&, const std::optional<nb::list>&, Use,
                    const Layout*>(),
           "names"_a, "arrays"_a, "outs"_a, "use"_a, "layout"_a.none())
      .def("set_rows", &Gradients::SetRows);

  nb::class_<Layout>(module, "Layout")
      .def("measure", Step<const StepSettings&>(&Layout::Measure))
      .def("clip", Step<const StepSettings&>(&Layout::Clip))
      // The totals are copied, since another thread could add to them meanwhile.
      .def("finish", Step<LossTotals, const StepSettings&>(&Layout::FinishTotals))
      .def("veto_next_step",
           [](Layout& layout) {
             const Turn turn(&layout, "layout");
             layout.VetoNextStep();
           })
      .def("share_loss",
           [](Layout& layout, int first, const std::string& advice, const std::string& warning) {
             const Turn turn(&layout, "layout");
             const WithoutGil released;
             layout.ShareLoss({first, advice, warning});
           })
      .def(
          "check_balance",
          [](Layout& layout, BalanceCheck check, std::optional<int> period,
             std::vector<GradientPath> paths) {
            const Turn turn(&layout, "layout");
            return Blocking([&] { return layout.CheckBalance({check, period, std::move(paths)}); });
          })
      .def("expect_identical_copies", &Layout::ExpectIdenticalCopies, nb::call_guard<WithoutGil>())
      .def("rehearse_next_step", &Layout::RehearseNextStep)
      .def("origin_search", &Layout::origin_search)
      .def("note_unused", &Layout::NoteUnused)
      .def("unused", &Layout::unused, nb::call_guard<WithoutGil>())
      .def("announce_weights",
           [](Layout& layout, const TermWeights& weights, int loss_replicas) {
             const Turn turn(&layout, "layout");
             return Blocking([&] { return layout.AnnounceWeights(weights, loss_replicas); });
           })
      .def("forget_weights", &Layout::ForgetWeights)
      .def("set_aliases", &Layout::SetAliases)
      .def("spike_history",
           [](const Layout& layout) {
             const Turn turn(&layout, "layout");
             const WithoutGil released;
             return layout.spike_history();
           })
      .def("set_spike_history",
           [](Layout& layout, const SpikeHistory& history) {
             const Turn turn(&layout, "layout");
             Blocking([&] { return layout.SetSpikeHistory(history); });
           })
      .def("save", BlockingAs<const std::filesystem::path&>(&Layout::Save))
      .def("shards", &ShardsOf);
  nb::class_<LoneStep>(module, "LoneStep")
      .def("__init__", [](LoneStep* self) { new (self) LoneStep(Check(LoneThreads())); })
      .def("clip", Step<const StepSettings&>(&LoneStep::Clip, "thread's gradcoord.clip"));
}

}  // namespace gradcoord::python
