// The statistics of a Stepper's windows.

#include "bindings.h"
#include "gradcoord/proto/convert.h"

namespace gradcoord::python {
namespace {

using worker::Tally;

nb::bytes NormSum(const Tally& tally) {
  v1::ExactSum message;
  proto::Encode(tally.norm_sum, message);
  const std::string bytes = message.SerializeAsString();
  return nb::bytes(bytes.data(), bytes.size());
}

// After the other fields are set. Returns whether they all fit together.
bool RestoreNorms(Tally& tally, double mean, const nb::bytes& exact_sum) {
  v1::ExactSum message;
  if (exact_sum.size() == 0) tally.SetMeanNorm(mean);
  return message.ParseFromString(FromBytes(exact_sum)) && proto::AddTo(message, tally.norm_sum) &&
         tally.IsPossible();
}

}  // namespace

nb::tuple ToTuple(const AccumulatorStats& stats) {
  return nb::make_tuple(stats.updates, stats.microbatches, stats.clips, stats.mean_norm,
                        stats.max_norm);
}

void BindTally(nb::module_& module) {
  nb::class_<Tally>(module, "Tally")
      .def(nb::init<>())
      .def_rw("updates", &Tally::updates)
      .def_rw("microbatches", &Tally::microbatches)
      .def_rw("clips", &Tally::clips)
      .def_rw("finite", &Tally::finite_norms)
      .def_rw("max_norm", &Tally::max_norm)
      .def("add_update", &Tally::AddUpdate)
      .def("stats", [](const Tally& tally) { return ToTuple(tally.Stats()); })
      .def("norm_sum", &NormSum)
      .def("restore_norms", &RestoreNorms);
}

}  // namespace gradcoord::python
