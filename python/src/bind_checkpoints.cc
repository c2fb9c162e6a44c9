// The folder of an elastic loop's checkpoints, whose claims name no job.

#include "bindings.h"
#include "gradcoord/worker/checkpoint_folder.h"

namespace gradcoord::python {

void BindCheckpoints(nb::module_& module) {
  using Folder = CheckpointFolder;
  nb::class_<Folder>(module, "CheckpointFolder")
      .def("__init__",
           [](Folder* self, const nb::bytes& path) {
             Check(Folder(FromBytes(path)).Make());
             new (self) Folder(FromBytes(path));
           })
      .def("begin_fence", [](Folder& self) { Blocking([&] { return self.BeginFence({}); }); })
      .def("complete_fence", [](Folder& self) { Blocking([&] { return self.CompleteFence(); }); })
      .def("claim",
           [](Folder& self) {
             const uint64_t attempt = Folder::NewAttempt();
             Blocking([&] { return self.Claim({.attempt = attempt}); });
             return attempt;
           })
      .def_static("claim_name",
                  [](uint64_t attempt) { return Folder::ClaimName({.attempt = attempt}); })
      .def("release", &Folder::Release, nb::call_guard<WithoutGil>())
      .def("publish_step",
           [](Folder& self, int64_t step, size_t keep) {
             Blocking([&] { return self.PublishStep(step, keep); });
           })
      .def("newest_step",
           [](const Folder& self) {
             const std::vector<int64_t> steps = Blocking([&] { return self.Steps(); });
             return steps.empty() ? -1 : steps.back();
           })
      .def_static("step_name", &Folder::StepName);
}

}  // namespace gradcoord::python
