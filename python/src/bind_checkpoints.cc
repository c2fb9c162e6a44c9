// The folder of an elastic loop's checkpoints, and the exit status of a loop that did not finish.

#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "bindings.h"
#include "gradcoord/worker/checkpoint_folder.h"
#include "gradcoord/worker/file_checksum.h"
#include "gradcoord/worker/job.h"

namespace gradcoord::python {

void BindCheckpoints(nb::module_& module) {
  nb::class_<Claimant>(module, "Claimant")
      .def("__init__",
           [](Claimant* self, const Job& job, const std::string& name, const std::string& address,
              uint64_t attempt) {
             new (self) Claimant{Claimant::HashJob(name, address), job.run(), attempt};
           })
      .def_static("new_attempt", &CheckpointFolder::NewAttempt)
      .def("name", &CheckpointFolder::ClaimName);

  using Folder = CheckpointFolder;
  nb::class_<Folder>(module, "CheckpointFolder")
      .def("__init__",
           [](Folder* self, const nb::bytes& path) { new (self) Folder(FromBytes(path)); })
      .def("make", [](const Folder& self) { Check(self.Make()); })
      .def("begin_fence", BlockingMethod(&Folder::BeginFence))
      .def("complete_fence", BlockingMethod(&Folder::CompleteFence))
      .def("claim", BlockingMethod(&Folder::Claim))
      .def("release", &Folder::Release, nb::call_guard<WithoutGil>())
      .def("publish_step",
           [](const Folder& self, const nb::bytes& draft, int64_t step, size_t keep,
              bool finite_parameters, std::optional<bool> finite_step) {
             return Blocking([&, path = FromBytes(draft)] {
               return self.PublishStep(path, step, keep, {finite_parameters, finite_step});
             });
           })
      .def("newest_step",
           [](const Folder& self) {
             const std::vector<int64_t> steps = Blocking([&] { return self.Steps(); });
             return steps.empty() ? -1 : steps.back();
           })
      .def_static("step_name", &Folder::StepName);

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
