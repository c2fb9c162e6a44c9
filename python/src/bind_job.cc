// Jobs and groups, and the notices that reach a rank between calls.

#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/tuple.h>
#include <sys/eventfd.h>

#include <memory>
#include <mutex>
#include <tuple>

#include "bindings.h"
#include "gradcoord/core/descriptor.h"
#include "gradcoord/worker/job.h"

namespace gradcoord::python {
namespace {

using Milliseconds = std::chrono::milliseconds;
using ShardFields =
    std::tuple<std::string, std::vector<int64_t>, int, int, int, std::optional<int64_t>, bool>;
using RecordFields = std::tuple<std::string, std::string, bool, std::vector<int>>;

// Failures and warnings, queued for a Python thread that reads `descriptor`. The connection's
// callbacks thus never wait for the GIL.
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

  nb::tuple Take() {
    std::unique_lock lock(mutex_);
    const std::vector<Error> failures = std::exchange(failures_, {});
    const std::vector<StallWarning> warnings = std::exchange(warnings_, {});
    lock.unlock();
    nb::list errors;
    nb::list stalls;
    for (const Error& failure : failures) errors.append(ToException(failure));
    for (const StallWarning& warning : warnings) {
      stalls.append(nb::make_tuple(warning.message, warning.first_waiting_rank));
    }
    return nb::make_tuple(errors, stalls);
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
};

// What Connect would refuse, for before a coordinator is hosted.
void CheckJoin(const std::string& name, int rank, int world_size, const nb::bytes& token,
               int64_t timeout_ms) {
  Check(CheckOptions({.job = name,
                      .rank = rank,
                      .world_size = world_size,
                      .timeout = Milliseconds(timeout_ms),
                      .token = FromBytes(token)}));
}

Job Join(const std::string& address, const std::string& name, int rank, int world_size,
         const std::string& token, int64_t timeout_ms, bool hosted,
         const std::shared_ptr<Notices>& notices) {
  return Blocking([&] {
    return Connect({.address = address,
                    .job = name,
                    .rank = rank,
                    .world_size = world_size,
                    .timeout = Milliseconds(timeout_ms),
                    .on_failure = [notices](const Error& error) { notices->Add(error); },
                    .on_warning = [notices](const StallWarning& stall) { notices->Add(stall); },
                    .token = token,
                    .interrupted = SignalHandlerRaised,
                    .host_rank = hosted ? std::optional(0) : std::nullopt});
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
  BindGroup(module);

  nb::class_<Notices>(module, "Notices")
      .def(nb::init<>())
      .def("descriptor", &Notices::descriptor)
      .def("wake", &Notices::Wake)
      .def("take", &Notices::Take);

  // Whatever takes the connection's lock gives up the GIL first.
  nb::class_<Job, Group>(module, "Job")
      .def("epoch", &Job::epoch, nb::call_guard<WithoutGil>())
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
      .def("rejoin", [](Job& job) { Blocking([&] { return job.Rejoin(); }); });

  module.def("check_join", &CheckJoin);
  module.def("connect", &Join);
  module.def("launcher_place", [] {
    const JobOptions options = Check(OptionsFromEnvironment());
    return nb::make_tuple(options.rank, options.world_size);
  });
}

}  // namespace gradcoord::python
