#include "bindings.h"
#include "gradcoord/core/version.h"
#include "gradcoord/proto/grpc_locks.h"
#include "refusals.h"

NB_MODULE(_native, module) {
  namespace python = gradcoord::python;
  // Daemon threads and forked children hold objects at exit, rightly.
  nanobind::set_leak_warnings(false);
  gradcoord::proto::SkipLockOrderChecks();
  module.attr("version") = std::string{gradcoord::Version()};
  python::BindProgress(module);
  python::BindSteps(module);
  python::BindQueued(module);
  python::BindLimits(module);
  python::BindAccumulator(module);
  python::BindCheckpoints(module);
  python::BindGroup(module);
  python::BindJob(module);
  python::BindAgreement(module);
  python::BindMembers(module);
  python::BindWindow(module);
}
