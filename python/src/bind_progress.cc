// A rank's progress, and a look at its stack while its interpreter is locked.

#include <nanobind/stl/map.h>
#include <nanobind/stl/string_view.h>
#include <sys/mman.h>

#include <csignal>
#include <mutex>

#include "absl/strings/str_format.h"
#include "bindings.h"
#include "gradcoord/core/descriptor.h"
#include "gradcoord/worker/collective_order.h"

namespace gradcoord::python {
namespace {

// Only faulthandler can read stacks without the GIL, and only in a signal's handler. It is given a
// signal that nothing else uses, which the reader sends to itself, so no other thread's system call
// is interrupted.
class StackDump {
 public:
  static StackDump& Get() {
    static auto* const dump = new StackDump;
    return *dump;
  }

  // `install(signal, descriptor)` registers the handler. Once in each process, with the GIL.
  void Prepare(const nb::callable& install) {
    if (std::exchange(process_, getpid()) == getpid()) return;
    file_ = Descriptor(memfd_create("gradcoord-stacks", MFD_CLOEXEC));
    for (int each = SIGRTMAX - 2; signal_ == 0 && each > SIGRTMIN; --each) {
      if (HandlerOf(each) == SIG_DFL) signal_ = each;
    }
    if (signal_ == 0 || !file_.is_open()) return;
    install(signal_, file_.get());
    handler_ = HandlerOf(signal_);
  }

  std::string Read(uint64_t thread) {
    const std::lock_guard lock(mutex_);
    if (handler_ == SIG_DFL || HandlerOf(signal_) != handler_) return "";
    if (ftruncate(file_.get(), 0) != 0 || lseek(file_.get(), 0, SEEK_SET) != 0) return "";
    raise(signal_);
    std::string all(std::max<off_t>(lseek(file_.get(), 0, SEEK_CUR), 0), '\0');
    all.resize(std::max<ssize_t>(pread(file_.get(), all.data(), all.size(), 0), 0));
    const size_t heading = all.find(absl::StrFormat("hread 0x%016x ", thread));
    const size_t first = all.find('\n', heading);
    return first == std::string::npos ? "" : all.substr(first + 1, all.find("\n\n", first) - first);
  }

 private:
  static sighandler_t HandlerOf(int signal) {
    struct sigaction action = {};
    sigaction(signal, nullptr, &action);
    return action.sa_handler;
  }

  std::mutex mutex_;
  pid_t process_ = 0;
  int signal_ = 0;
  sighandler_t handler_ = SIG_DFL;
  Descriptor file_{-1};
};

void SetWork(Reporter& reporter, const std::optional<std::map<Phase, double>>& seconds) {
  if (!seconds) return reporter.SetWork(std::nullopt);
  Reporter::PhaseTimes times{};
  for (const auto& [phase, time] : *seconds) {
    times[static_cast<size_t>(phase)] =
        std::chrono::round<Time>(std::chrono::duration<double>(time));
  }
  reporter.SetWork(times);
}

}  // namespace

std::string StackWithoutGil(uint64_t thread) { return StackDump::Get().Read(thread); }

void BindProgress(nb::module_& module) {
  nb::enum_<Phase>(module, "Phase")
      .value("data", Phase::kData)
      .value("forward", Phase::kForward)
      .value("backward", Phase::kBackward)
      .value("engine", Phase::kEngine)
      .value("optimizer", Phase::kOptimizer)
      .value("evaluation", Phase::kEvaluation)
      .value("compilation", Phase::kCompilation)
      .value("checkpoint", Phase::kCheckpoint)
      .value("other", Phase::kOther);
  nb::enum_<FailureSource>(module, "FailureSource")
      .value("own", FailureSource::kOwn)
      .value("engine", FailureSource::kEngine)
      .value("engine_timeout", FailureSource::kEngineTimeout);
  nb::class_<OpenCollective>(module, "OpenCollective")
      .def(nb::init<std::string, std::vector<int>, uint64_t, std::string>());
  nb::class_<Sighting>(module, "Sighting")
      .def(nb::init<uint64_t, std::string, uint64_t>())
      .def_ro("marks", &Sighting::marks)
      .def_ro("place", &Sighting::place)
      .def_rw("phase", &Sighting::phase)
      .def_rw("at_barrier", &Sighting::at_barrier)
      .def_rw("sees_waits", &Sighting::sees_waits)
      .def_rw("collective", &Sighting::collective)
      .def_rw("entered", &Sighting::entered);
  nb::class_<Reporter>(module, "Reporter")
      .def("set_phase", &Reporter::SetPhase)
      .def("set_step", &Reporter::SetStep)
      .def("mark", &Reporter::Mark)
      .def("enter_engine", [](Reporter& reporter) { reporter.EnterEngine(); })
      .def("leave_engine", &Reporter::LeaveEngine)
      .def("in_engine", &Reporter::in_engine)
      .def("set_role", &Reporter::SetRole)
      .def("set_work", &SetWork)
      .def("marks", &Reporter::marks)
      .def("saw", &Reporter::Saw);
  nb::class_<OriginSearch>(module, "OriginSearch")
      .def("enter", &OriginSearch::Enter)
      .def("note_activations", &OriginSearch::NoteActivations)
      .def("note_loss", &OriginSearch::NoteLoss);
  nb::class_<CollectiveOrder>(module, "CollectiveOrder")
      .def(nb::init<const Group&>())
      .def("enter", BlockingMethod(&CollectiveOrder::Enter))
      .def("try_enter", &CollectiveOrder::TryEnter)
      .def("end_step", &CollectiveOrder::EndStep)
      .def("forget", &CollectiveOrder::Forget);
  module.def("prepare_stack_dump",
             [](const nb::callable& install) { StackDump::Get().Prepare(install); });
}

}  // namespace gradcoord::python
