// The rounds by which ranks fail together, and who goes on afterwards.

#include <nanobind/stl/pair.h>

#include "bindings.h"
#include "gradcoord/worker/agreement.h"
#include "refusals.h"

namespace gradcoord::python {
namespace {

// `kind` is the name of an exception's class.
Survival::Verdict Judge(Survival& survival, Job& job, const std::string& kind,
                        const std::vector<int>& ranks, const std::vector<int>& first_blamed,
                        bool holds_state, const nb::callable& told_to_leave) {
  Error error = {ErrorKind::kUnavailable, "", ranks};
  for (int each = 1; each <= static_cast<int>(ErrorKind::kBalance); ++each) {
    if (kind == ErrorKindName(ErrorKind{each})) error.kind = ErrorKind{each};
  }
  const auto ask = [&] { return WithGil([&] { return nb::cast<bool>(told_to_leave()); }); };
  return Blocking([&]() -> absl::StatusOr<Survival::Verdict> {
    return survival.Judge(job, error, first_blamed, holds_state, ask);
  });
}

// From the bytes of an integer, the lowest first.
RecordSet ToRecordSet(const nb::bytes& bytes) {
  RecordSet records;
  const auto* data = static_cast<const uint8_t*>(bytes.data());
  for (size_t i = 0; i < std::min(8 * bytes.size(), records.size()); ++i) {
    records[i] = (data[i / 8] >> i % 8 & 1) != 0;
  }
  return records;
}

std::vector<bool> Needs(Group& group, const std::vector<ScopeRecord>& records,
                        const std::vector<nb::bytes>& inputs, const nb::bytes& used,
                        const std::string& tag) {
  std::vector<RecordSet> sets(records.size());
  for (size_t i = 0; i < sets.size(); ++i) sets[i] = ToRecordSet(inputs.at(i));
  return Blocking([&, own = ToRecordSet(used)] {
    return AgreeNeeds(group, records, std::move(sets), own, tag);
  });
}

}  // namespace

void BindAgreement(nb::module_& module) {
  const nb::exception<Refusal> refused(module, "Refused", PyExc_BaseException);
  module.def("refuse_together", [](Job& job, const std::string& tag, const std::string& problem) {
    Refusable([&] { return RefuseTogether(job, tag, problem); });
  });
  module.def("match_rank_zero", [](Job& job, const std::string& settings) {
    Blocking([&] { return MatchRankZero(job, settings); });
  });
  module.def("first_difference",
             [](Group& group, const std::vector<double>& numbers, const std::string& tag) {
               return Blocking([&] { return FirstDifference(group, numbers, tag); });
             });
  module.def("agree_needs", &Needs);
  nb::class_<Lockstep>(module, "Lockstep")
      .def(nb::init<const Group&, std::vector<int>, std::optional<int64_t>>())
      .def("enter", BlockingMethod(&Lockstep::Enter))
      .def("leave", BlockingMethod(&Lockstep::Leave));

  nb::class_<Survival::Verdict>(module, "Verdict")
      .def_ro("goes_on", &Survival::Verdict::goes_on)
      .def_ro("someone_leaves", &Survival::Verdict::someone_leaves)
      .def_ro("reports", &Survival::Verdict::reports)
      .def_ro("cause", &Survival::Verdict::cause);
  nb::class_<Survival>(module, "Survival")
      .def(nb::init<>())
      .def("judge", &Judge)
      .def("note_restored", &Survival::NoteRestored);
}

}  // namespace gradcoord::python
