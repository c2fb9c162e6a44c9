// The folder of an elastic loop's checkpoints, and the exit status of a loop that did not finish.

#include <nanobind/stl/shared_ptr.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "bindings.h"
#include "gradcoord/worker/checkpoint_saver.h"
#include "gradcoord/worker/file_checksum.h"
#include "refusals.h"

namespace gradcoord::python {
namespace {

using Draft = CheckpointDraft;
using Saver = CheckpointSaver;

void MakeSaver(Saver* self, const std::filesystem::path& path, int64_t every, size_t keep,
               int64_t patience_ms, const nb::callable& warn) {
  Check(CheckpointFolder(path).Make());
  const auto tell = [warn](const std::string& text) { WithGil([&] { warn(text); }); };
  new (self)
      Saver(path, {every, keep, std::chrono::milliseconds(patience_ms), tell, SignalHandlerRaised});
}

// What `begin` raises passes through the saver to the caller.
auto AsBegin(const nb::callable& begin) {
  return [&begin](const std::shared_ptr<Draft>& draft) {
    return WithGil([&] { return nb::cast<size_t>(begin(draft)); });
  };
}

}  // namespace

void BindCheckpoints(nb::module_& module) {
  nb::class_<Draft>(module, "Draft")
      .def_prop_ro("path", &Draft::path)
      .def_prop_ro("step", &Draft::step)
      .def_prop_ro("is_cancelled", &Draft::is_cancelled)
      .def_prop_ro("is_written", &Draft::is_written)
      .def("await_parts", BlockingMethod(&Draft::AwaitParts))
      .def("publish",
           [](Draft& self, bool finite_parameters, bool has_nan, std::optional<bool> finite_step) {
             return Blocking([&] {
               return self.Publish({finite_parameters, finite_step, has_nan});
             });
           })
      .def("fail", &Draft::Fail)
      .def("end", &Draft::End, nb::call_guard<WithoutGil>());

  nb::class_<Saver>(module, "Saver")
      .def("__init__", &MakeSaver)
      .def("open", [](Saver& self, Job& job) { return Refusable([&] { return self.Open(job); }); })
      .def("is_due", &Saver::IsDue)
      .def("has_room", BlockingMethod(&Saver::HasRoom))
      .def("settle", BlockingMethod(&Saver::Settle))
      .def("save_soon",
           [](Saver& self, Job& job, int64_t step, const nb::callable& begin) {
             Blocking([&] { return self.SaveSoon(job, step, AsBegin(begin)); });
           })
      .def("save_now",
           [](Saver& self, Job& job, int64_t step, bool insist, const nb::callable& begin) {
             Refusable([&] { return self.SaveNow(job, step, insist, AsBegin(begin)); });
           })
      .def("save_alone",
           [](Saver& self, int64_t step, const nb::callable& begin) {
             Blocking([&] { return self.SaveAlone(step, AsBegin(begin)); });
           })
      .def("cancel", &Saver::Cancel)
      .def("close", BlockingMethod(&Saver::Close))
      .def("newest_step",
           [](const Saver& self) { return Blocking([&] { return self.folder().NewestStep(); }); })
      .def("is_doubtful",
           [](const Saver& self, int64_t step) { return self.folder().IsDoubtful(step); })
      .def_static("step_name", &CheckpointFolder::StepName);

  module.def("seal_file", [](const nb::bytes& name) {
    Blocking([path = FromBytes(name)] { return SealFile(path); });
  });
  module.def("verify_file", [](const nb::bytes& name) {
    Blocking([path = FromBytes(name)] { return VerifyFile(path); });
  });

  // Python cannot change its status from `atexit`, short of skipping the handlers that follow.
  module.def("exit_as_terminated", [] {
    const auto replace_success = [](int status, void* /*unused*/) {
      if (status != 0) return;
      std::fflush(nullptr);
      _exit(128 + SIGTERM);
    };
    on_exit(replace_success, nullptr);
  });
}

}  // namespace gradcoord::python
