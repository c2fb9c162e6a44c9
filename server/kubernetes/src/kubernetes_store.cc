#include "gradcoord/server/kubernetes_store.h"

#include <chrono>
#include <utility>

#include "absl/strings/ascii.h"
#include "api_client.h"
#include "gradcoord/core/text.h"
#include "objects.h"

namespace gradcoord::server {
namespace kubernetes {
namespace {

// A renewal that hangs must leave time for another, within the default lease.
constexpr std::chrono::seconds kLeaseTimeout(2);
constexpr std::chrono::seconds kJobTimeout(5);
constexpr char kPageItems[] = "32";  // Each may hold a megabyte.

// The objects of one kind in one namespace.
class Collection {
 public:
  Collection(std::string kind, const std::string& api, const Cluster& cluster,
             std::chrono::seconds timeout)
      : kind_(std::move(kind)),
        space_(cluster.space),
        path_(api + "/namespaces/" + space_ + "/" + absl::AsciiStrToLower(kind_) + "s"),
        api_(cluster, timeout) {}

  // Null if there is none.
  absl::StatusOr<Json> Read(const std::string& name) {
    absl::StatusOr<Json> object = api_.Send({"read " + Describe(name), "GET", PathOf(name)});
    return absl::IsNotFound(object.status()) ? Json() : std::move(object);
  }

  absl::StatusOr<Json> ReadPage(const std::string& selector, const std::string& position) {
    Call call = {"list the " + kind_ + "s of namespace " + Quote(space_), "GET", path_};
    call.query = {{"labelSelector", selector}, {"limit", kPageItems}, {"continue", position}};
    return api_.Send(call);
  }

  absl::StatusOr<StoreVersion> Swap(const Json& object, const StoreVersion& version) {
    const std::string name = TextAt(object, "/metadata/name");
    const absl::StatusOr<Json> stored =
        api_.Send(version.empty() ? Call{"create " + Describe(name), "POST", path_, object}
                                  : Call{"update " + Describe(name), "PUT", PathOf(name), object});
    if (stored.ok()) return VersionOf(*stored);
    return version.empty() ? stored.status() : GoneIsChanged(stored.status());
  }

  absl::Status Remove(const std::string& name, const StoreVersion& version) {
    const std::string what = "delete " + Describe(name);
    if (version.empty()) {
      const absl::StatusOr<Json> object = Read(name);
      if (!object.ok() || object->is_null()) return object.status();
      return absl::AbortedError("cannot " + what + ": another writer came first");
    }
    const Json options = {{"preconditions", Preconditions(version)}};
    return GoneIsChanged(api_.Send({what, "DELETE", PathOf(name), options}).status());
  }

  // Puts the name of `object` before the words of an error about it.
  template <typename Value>
  absl::StatusOr<Value> Named(const Json& object, absl::StatusOr<Value> value) const {
    if (value.ok()) return value;
    return absl::Status(value.status().code(), Describe(TextAt(object, "/metadata/name")) + " " +
                                                   std::string{value.status().message()});
  }

  std::string Describe(const std::string& name) const {
    return "the " + kind_ + " " + Quote(space_ + "/" + name);
  }

  absl::Time server_time() const { return api_.server_time(); }

 private:
  static absl::Status GoneIsChanged(const absl::Status& status) {
    return absl::IsNotFound(status) ? absl::AbortedError(status.message()) : status;
  }

  std::string PathOf(const std::string& name) const { return path_ + "/" + name; }

  const std::string kind_;
  const std::string space_;
  const std::string path_;
  ApiClient api_;
};

class KubernetesStore final : public Store {
 public:
  KubernetesStore(std::string name, const Cluster& cluster)
      : name_(std::move(name)),
        space_(cluster.space),
        leases_("Lease", "/apis/coordination.k8s.io/v1", cluster, kLeaseTimeout),
        records_("ConfigMap", "/api/v1", cluster, kJobTimeout) {}

  std::string Name() const override {
    return "the Kubernetes store " + Quote(space_ + "/" + name_);
  }

  std::optional<size_t> MaxRecordBytes() const override { return kConfigMapBytes; }

  absl::StatusOr<Lease> ReadLease() override {
    const absl::StatusOr<Json> object = leases_.Read(name_);
    if (!object.ok()) return object.status();
    if (object->is_null()) return Lease();
    return leases_.Named(*object, FromLease(*object, leases_.server_time()));
  }

  absl::StatusOr<StoreVersion> SwapLease(const Lease& lease) override {
    return leases_.Swap(ToLease(name_, lease), lease.version);
  }

  std::string KeyOf(const std::string& job) const override { return ConfigMapName(name_, job); }

  absl::StatusOr<JobPage> ListJobs(const std::string& position) override {
    absl::StatusOr<Json> list = records_.ReadPage(std::string(kStoreLabel) + "=" + name_, position);
    if (!list.ok()) return list.status();
    JobPage page = {.next = TextAt(*list, "/metadata/continue")};
    for (const Json& object : (*list)["items"]) {
      absl::StatusOr<StoredJob> job = records_.Named(object, FromConfigMap(name_, object));
      if (job.ok()) {
        page.jobs.push_back(*std::move(job));
      } else {
        page.damaged.push_back(
            {TextAt(object, "/metadata/name"), std::string{job.status().message()}});
      }
    }
    return page;
  }

  absl::StatusOr<StoredJob> ReadJob(const std::string& job) override {
    const absl::StatusOr<Json> object = records_.Read(KeyOf(job));
    if (!object.ok()) return object.status();
    if (object->is_null()) return StoredJob{.job = job};
    return records_.Named(*object, FromConfigMap(name_, *object));
  }

  absl::StatusOr<StoreVersion> SwapJob(const StoredJob& job) override {
    if (const size_t bytes = job.job.size() + job.record.size(); bytes > kConfigMapBytes) {
      return absl::ResourceExhaustedError("the record of job " + Quote(job.job) + " has " +
                                          std::to_string(bytes) + " bytes, and a ConfigMap holds " +
                                          std::to_string(kConfigMapBytes) +
                                          ". Use fewer workers, or a coordinator with --state-dir");
    }
    return records_.Swap(ToConfigMap(name_, job), job.version);
  }

  absl::Status RemoveJob(const std::string& job, const StoreVersion& version) override {
    return records_.Remove(KeyOf(job), version);
  }

  absl::StatusOr<std::string> SetAside(const DamagedRecord& record) override {
    const absl::StatusOr<Json> object = records_.Read(record.key);
    if (!object.ok()) return object.status();
    if (object->is_null() ||
        (FromConfigMap(name_, *object).ok() && VersionOf(*object) != record.version)) {
      return absl::AbortedError("another writer has changed " + records_.Describe(record.key));
    }
    const Json copy = ToDamaged(name_, *object);
    // If it exists, an earlier try made it.
    absl::Status copied = records_.Swap(copy, "").status();
    if (!copied.ok() && !absl::IsAborted(copied)) return copied;
    absl::Status removed = records_.Remove(record.key, VersionOf(*object));
    if (!removed.ok()) return removed;
    return records_.Describe(TextAt(copy, "/metadata/name"));
  }

 private:
  const std::string name_;
  const std::string space_;
  // Each has its own connection, so that a large record never delays a renewal.
  Collection leases_;
  Collection records_;
};

}  // namespace
}  // namespace kubernetes

absl::StatusOr<std::unique_ptr<Store>> OpenKubernetesStore(const KubernetesStoreOptions& options) {
  const std::string name(Trim(options.name));
  if (absl::Status status = kubernetes::CheckLabel("the store's name", name); !status.ok()) {
    return status;
  }
  const absl::StatusOr<kubernetes::Cluster> cluster =
      kubernetes::FindCluster(options.credentials, options.kubernetes_namespace);
  if (!cluster.ok()) return cluster.status();
  return std::make_unique<kubernetes::KubernetesStore>(name, *cluster);
}

}  // namespace gradcoord::server
