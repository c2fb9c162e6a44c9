// Jobs and groups, and the notices that reach a rank between calls.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <sys/eventfd.h>

#include <memory>
#include <mutex>
#include <tuple>

#include "bindings.h"
#include "gradcoord/client/environment.h"
#include "gradcoord/core/descriptor.h"
#include "gradcoord/core/ranks_by_claim.h"
#include "gradcoord/worker/job.h"

namespace gradcoord::python {
namespace {

using Milliseconds = std::chrono::milliseconds;
using ShardFields =
    std::tuple<std::string, std::vector<int64_t>, int, int, int, std::optional<int64_t>, bool>;
using RecordFields = std::tuple<std::string, std::string, bool, std::vector<int>>;

// Failures, warnings and waits, queued for a Python thread that reads `descriptor`. The
// connection's callbacks thus never wait for the GIL.
class Notices {
 public:
  Notices() : ready_(eventfd(0, EFD_CLOEXEC)) {
    if (ready_.get() < 0)
      Raise({ErrorKind::kUnavailable, "cannot join: no file descriptor is free"});
  }

  int descriptor() const { return ready_.get(); }
  void Wake() const { eventfd_write(ready_.get(), 1); }

  void Add(const Error& failure) { Push(failures_, failure); }
  void Add(const StallWarning& warning) { Push(warnings_, warning); }
  void Add(const std::string& wait) { Push(waits_, wait); }

  nb::tuple Take() {
    std::unique_lock lock(mutex_);
    const std::vector<Error> failures = std::exchange(failures_, {});
    const std::vector<StallWarning> warnings = std::exchange(warnings_, {});
    const std::vector<std::string> waits = std::exchange(waits_, {});
    lock.unlock();
    nb::list errors;
    nb::list stalls;
    for (const Error& failure : failures) errors.append(ToException(failure));
    for (const StallWarning& warning : warnings) {
      stalls.append(nb::make_tuple(warning.message, warning.first_waiting_rank));
    }
    return nb::make_tuple(errors, stalls, waits);
  }

 private:
  template <typename T>
  void Push(std::vector<T>& queue, const T& notice) {
    const std::lock_guard lock(mutex_);
    queue.push_back(notice);
    Wake();
  }

  Descriptor ready_;
  std::mutex mutex_;
  std::vector<Error> failures_;
  std::vector<StallWarning> warnings_;
  std::vector<std::string> waits_;
};

void BindOptions(nb::module_& module) {
  nb::class_<TlsOptions>(module, "Tls")
      .def_rw("ca_file", &TlsOptions::ca_file)
      .def_rw("cert_file", &TlsOptions::cert_file)
      .def_rw("key_file", &TlsOptions::key_file)
      .def_rw("server_name", &TlsOptions::server_name);

  nb::class_<JobOptions>(module, "Options")
      .def(nb::init<>())
      .def_rw("address", &JobOptions::address)
      .def_rw("job", &JobOptions::job)
      .def_rw("rank", &JobOptions::rank)
      .def_rw("world_size", &JobOptions::world_size)
      .def_rw("min_workers", &JobOptions::min_workers)
      .def_rw("max_workers", &JobOptions::max_workers)
      .def_rw("patient", &JobOptions::patient)
      .def_rw("token_file", &JobOptions::token_file)
      .def_rw("tls", &JobOptions::tls)
      .def_prop_rw(
          "timeout_ms", [](const JobOptions& options) { return options.timeout.count(); },
          [](JobOptions& options, int64_t ms) { options.timeout = Milliseconds(ms); })
      .def_prop_rw(
          "token",
          [](const JobOptions& options) {
            return nb::bytes(options.token.data(), options.token.size());
          },
          [](JobOptions& options, const nb::bytes& token) { options.token = FromBytes(token); })
      .def("fill_credentials",
           [](JobOptions& options) { Check(CredentialsFromEnvironment(options)); })
      .def("check", [](const JobOptions& options) { Check(CheckOptions(options)); });
}

Job Join(JobOptions options, bool hosted, const std::shared_ptr<Notices>& notices) {
  options.on_failure = [notices](const Error& error) { notices->Add(error); };
  options.on_warning = [notices](const StallWarning& stall) { notices->Add(stall); };
  options.on_waiting = [notices](const std::string& wait) { notices->Add(wait); };
  options.interrupted = SignalHandlerRaised;
  if (hosted) options.host_rank = 0;
  return Blocking([&] {
    absl::StatusOr<Job> job = Connect(std::move(options));
    // The caller will never see this job, and dropping it must not tell spares that it is done.
    if (job.ok() && SignalHandlerRaised()) {
      job->RequestLeave();
      job->Close();
    }
    return job;
  });
}

BoundLayout Declare(Group& group, const std::vector<ShardFields>& declared) {
  std::vector<Shard> shards;
  shards.reserve(declared.size());
  for (const auto& [name, shape, rank, world, replicas, elements, frozen] : declared) {
    shards.push_back({name, shape, rank, world, replicas, elements, frozen});
  }
  return BoundLayout(Blocking([&] { return group.Declare(std::move(shards)); }));
}

std::vector<bool> AgreeScope(Group& group, const std::vector<RecordFields>& recorded,
                             const std::string& tag) {
  std::vector<ScopeRecord> records;
  records.reserve(recorded.size());
  for (const auto& [kind, role, needed, inputs] : recorded) {
    records.push_back({kind, role, needed, inputs});
  }
  return Blocking([&] { return group.AgreeScope(records, tag); });
}

void BindGroup(nb::module_& module) {
  using Values = const std::vector<double>&;
  using Text = const std::string&;
  nb::enum_<Reduction>(module, "Reduction")
      .value("sum", Reduction::kSum)
      .value("max", Reduction::kMax)
      .value("min", Reduction::kMin);

  nb::class_<Group>(module, "Group")
      .def("all_reduce",
           [](Group& group, Values values, Reduction reduction, Text tag) {
             return Blocking([&] { return group.AllReduce(values, reduction, tag); });
           })
      .def("all_gather",
           [](Group& group, Values values, Text tag) {
             return Blocking([&] { return group.AllGather(values, tag); });
           })
      .def("barrier", [](Group& group, Text tag) { Blocking([&] { return group.Barrier(tag); }); })
      .def("declare", &Declare)
      .def("restore_layout",
           [](Group& group, const nb::bytes& path) {
             const std::string name = FromBytes(path);
             return BoundLayout(Blocking([&] { return group.RestoreLayout(name); }));
           })
      .def("complete",
           [](Group& group, const LossTotals& loss, Text tag) {
             const CompletedLoss r =
                 Blocking([&, totals = loss] { return group.CompleteTotals(totals, tag); });
             return nb::make_tuple(r.local_sum, r.local_weight, r.global_sum, r.global_weight,
                                   r.global_count, r.global_mean);
           })
      .def("agree_scope", &AgreeScope)
      .def("abort",
           [](Group& group, Text reason) { Blocking([&] { return group.Abort(reason); }); })
      .def("refuse_layout",
           [](Group& group, Text reason) { Blocking([&] { return group.RefuseLayout(reason); }); });
}

}  // namespace

void BindJob(nb::module_& module) {
  BindOptions(module);
  BindGroup(module);

  nb::class_<Notices>(module, "Notices")
      .def(nb::init<>())
      .def("descriptor", &Notices::descriptor)
      .def("wake", &Notices::Wake)
      .def("take", &Notices::Take);

  // Whatever takes the connection's lock gives up the GIL first.
  nb::class_<Job, Group>(module, "Job")
      .def("epoch", &Job::epoch, nb::call_guard<WithoutGil>())
      .def("place", [](const Job& job) { return std::tuple(job.rank(), job.world_size()); })
      .def("holders", &Job::holders, nb::call_guard<WithoutGil>())
      .def("progress", &Job::progress, nb::call_guard<WithoutGil>())
      .def("ending", &Job::ending, nb::call_guard<WithoutGil>())
      .def("newcomers", &Job::newcomers, nb::call_guard<WithoutGil>())
      .def("local_address",
           [](const Job& job) { return Blocking([&] { return job.FindEndpoint(); }).ip; })
      .def("find_endpoint",
           [](const Job& job, const std::string& preferred) {
             const Endpoint found = Blocking([&] { return job.FindEndpoint(preferred); });
             return std::tuple(found.ip, found.interface, found.outward);
           })
      .def("request_leave", &Job::RequestLeave)
      .def("leave_requested", &Job::leave_requested)
      .def("close", &Job::Close, nb::call_guard<WithoutGil>())
      .def("open_group",
           [](Job& job, const std::string& name, const std::vector<int>& ranks) {
             return Blocking([&] { return job.OpenGroup(name, ranks); });
           })
      .def("set_key",
           [](Job& job, const std::string& key, const nb::bytes& bytes) {
             const std::string value = FromBytes(bytes);
             Blocking([&] { return job.SetKey(key, value); });
           })
      .def("get_key",
           [](Job& job, const std::string& key, int64_t timeout_ms) {
             const std::string value =
                 Blocking([&] { return job.GetKey(key, Milliseconds(timeout_ms)); });
             return nb::bytes(value.data(), value.size());
           })
      .def(
          "rejoin",
          [](Job& job, std::optional<uint64_t> progress) {
            Blocking([&] { return job.Rejoin(progress); });
          },
          nb::arg("progress").none());

  module.def("connect", &Join);
  module.def("interface_addresses", [] {
    nb::list addresses;
    for (const InterfaceAddress& address : InterfaceAddresses()) {
      addresses.append(nb::make_tuple(address.interface, address.ip));
    }
    return addresses;
  });
  module.def("at_fault", [](const std::vector<std::string>& claims) {
    RanksByClaim ranks;
    for (int rank = 0; rank < std::ssize(claims); ++rank) ranks.Add(claims[rank], rank);
    return RanksByClaim::AtFault(ranks.Sorted());
  });
  module.def("local_rank", [] { return Check(LocalRankFromEnvironment()); });
  module.def("launcher_place", [] {
    const JobOptions options = Check(OptionsFromEnvironment());
    return nb::make_tuple(options.rank, options.world_size);
  });
}

}  // namespace gradcoord::python
