// Joining a job, and the notices that reach a rank between calls.

#include <nanobind/stl/function.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <sys/eventfd.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <tuple>
#include <variant>

#include "bindings.h"
#include "gradcoord/client/job_name.h"
#include "gradcoord/client/options.h"
#include "gradcoord/core/descriptor.h"
#include "gradcoord/worker/hosting.h"

namespace gradcoord::python {
namespace {

using Milliseconds = std::chrono::milliseconds;

// Failures, warnings, waits and requests to look, queued for a Python thread that reads
// `descriptor`. The connection's callbacks thus never wait for the GIL.
class Notices {
 public:
  using Notice = std::variant<Error, StallWarning, std::string, std::monostate>;

  Notices() {
    if (ready_.get() < 0) {
      Raise({ErrorKind::kUnavailable, "cannot join: no file descriptor is free"});
    }
  }

  std::atomic<uint64_t> thread = PyThread_get_thread_ident();  // The one that trains.

  int descriptor() const { return ready_.get(); }
  void Wake() const { eventfd_write(ready_.get(), 1); }

  void Add(Notice notice) {
    const std::lock_guard lock(mutex_);
    queue_.push_back(std::move(notice));
    Wake();
  }

  std::vector<Notice> Take() {
    const std::lock_guard lock(mutex_);
    return std::exchange(queue_, {});
  }

 private:
  Descriptor ready_{eventfd(0, EFD_CLOEXEC)};
  std::mutex mutex_;
  std::vector<Notice> queue_;
};

void BindNotices(nb::module_& module) {
  nb::class_<Error>(module, "Failure")
      .def("exception", &ToException, nb::sig("def exception(self) -> typing.Any"));
  nb::class_<StallWarning>(module, "Stall")
      .def_ro("message", &StallWarning::message)
      .def_ro("first_waiting_rank", &StallWarning::first_waiting_rank);
  nb::class_<Notices>(module, "Notices")
      .def(nb::init<>())
      .def("descriptor", &Notices::descriptor)
      .def_prop_rw(
          "thread", [](const Notices& self) { return self.thread.load(); },
          [](Notices& self, uint64_t thread) { self.thread = thread; })
      .def("wake", &Notices::Wake)
      .def("take", &Notices::Take);
}

void BindOptions(nb::module_& module) {
  nb::class_<TlsOptions>(module, "Tls")
      .def_rw("ca_file", &TlsOptions::ca_file)
      .def_rw("cert_file", &TlsOptions::cert_file)
      .def_rw("key_file", &TlsOptions::key_file)
      .def_rw("server_name", &TlsOptions::server_name);

  nb::class_<JobOptions>(module, "Options")
      .def("__init__", [](JobOptions* self) { new (self) JobOptions(DefaultOptions()); })
      .def_rw("address", &JobOptions::address)
      .def_rw("job", &JobOptions::job)
      .def_rw("rank", &JobOptions::rank)
      .def_rw("world_size", &JobOptions::world_size)
      .def_rw("min_workers", &JobOptions::min_workers)
      .def_rw("max_workers", &JobOptions::max_workers)
      .def_rw("multiple_of", &JobOptions::multiple_of)
      .def_rw("resumable", &JobOptions::resumable)
      .def_rw("name_recurs", &JobOptions::name_recurs)
      .def("add_to_command",
           [](JobOptions& options, const nb::bytes& word) {
             options.command.push_back(FromBytes(word));
           })
      .def("job_name", &JobName)
      .def("new_job_name", &NewJobName)
      .def_rw("patient", &JobOptions::patient)
      .def_rw("tls", &JobOptions::tls)
      .def_rw("allow_plaintext_token", &JobOptions::allow_plaintext_token)
      .def_prop_rw(
          "timeout_ms", [](const JobOptions& options) { return options.timeout.count(); },
          [](JobOptions& options, int64_t ms) { options.timeout = Milliseconds(ms); })
      .def("set_token", [](JobOptions& options, const nb::bytes& token) {
        options.token = FromBytes(token);
        options.token_file.clear();  // An empty token means none, whatever the environment has.
      });
}

// What `exchange` raises passes through ConnectOrHost to the caller.
Job Join(JobOptions options, const std::shared_ptr<Notices>& notices,
         const nb::callable& exchange) {
  const auto ask = [&](const std::string& question, const MakeAnswer& answer) {
    return WithGil([&] { return nb::cast<std::string>(exchange(question, answer)); });
  };
  const auto add = [notices](Notices::Notice notice) { notices->Add(std::move(notice)); };
  options.on_failure = add;
  options.on_warning = add;
  options.on_waiting = add;
  options.on_look = [notices](Reporter& reporter, bool overdue) {
    overdue ? reporter.SawStack(StackWithoutGil(notices->thread)) : notices->Add(std::monostate());
  };
  options.interrupted = SignalHandlerRaised;
  return Blocking([&] {
    absl::StatusOr<Job> job = ConnectOrHost(std::move(options), ask);
    // The caller will never see this job, and dropping it must not tell spares that it is done.
    if (job.ok() && SignalHandlerRaised()) {
      job->RequestLeave();
      job->Close();
    }
    return job;
  });
}

auto FindEndpoint(const Job& job, const std::string& preferred) {
  const Endpoint found = Blocking([&] { return job.FindEndpoint(preferred); });
  return std::tuple(found.ip, found.interface, found.outward);
}

// `kind` is the name of an exception's class.
void CloseAfter(Job& job, const std::string& reason, const std::string& kind,
                FailureSource source) {
  std::optional<ErrorKind> known;
  for (int each = 1; each <= static_cast<int>(ErrorKind::kBalance); ++each) {
    if (kind == ErrorKindName(static_cast<ErrorKind>(each))) known = static_cast<ErrorKind>(each);
  }
  job.CloseAfter(reason, known, source);
}

void SetKey(Job& job, std::string_view key, const nb::bytes& bytes) {
  Blocking([&, value = FromBytes(bytes)] { return job.SetKey(key, value); });
}

nb::bytes GetKey(Job& job, std::string_view key, int64_t timeout_ms) {
  return ToBytes(Blocking([&] { return job.GetKey(key, Milliseconds(timeout_ms)); }));
}

}  // namespace

void BindJob(nb::module_& module) {
  BindNotices(module);
  BindOptions(module);

  // Whatever takes the connection's lock gives up the GIL first.
  const nb::call_guard<WithoutGil> without_gil;
  nb::class_<Job, Group>(module, "Job")
      .def("address", &Job::address)
      .def("name", &Job::name)
      .def("epoch", &Job::epoch, without_gil)
      .def("holders", &Job::holders, without_gil)
      .def("progress", &Job::progress, without_gil)
      .def("check_fresh_start", BlockingMethod(&Job::CheckFreshStart))
      .def("mark_finished", &Job::MarkFinished)
      .def("ending", &Job::ending, without_gil)
      .def("newcomers", &Job::newcomers, without_gil)
      .def("drained", &Job::drained, without_gil)
      .def("reporter", &Job::reporter)
      .def("close_after", &CloseAfter, without_gil)
      .def("find_endpoint", &FindEndpoint)
      .def("request_leave", &Job::RequestLeave)
      .def("leave_requested", &Job::leave_requested)
      .def("close", &Job::Close, without_gil)
      .def("open_group", BlockingMethod(&Job::OpenGroup))
      .def("set_key", &SetKey)
      .def("get_key", &GetKey)
      .def("rejoin", BlockingMethod(&Job::Rejoin));

  module.def("connect", &Join);
  module.def("finish_hosting", &FinishHosting, without_gil);
  module.def("local_rank", [] { return Check(LocalRankFromEnvironment()); });
  module.def("launcher_place", [] {
    const JobOptions options = Check(OptionsFromEnvironment());
    return std::tuple(options.rank, options.world_size);
  });
  nb::class_<InterfaceAddress>(module, "InterfaceAddress")
      .def_ro("interface", &InterfaceAddress::interface)
      .def_ro("ip", &InterfaceAddress::ip);
  module.def("interface_addresses", &InterfaceAddresses);
}

}  // namespace gradcoord::python
