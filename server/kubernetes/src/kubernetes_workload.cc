#include "gradcoord/server/kubernetes_workload.h"

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "absl/strings/str_split.h"
#include "api_client.h"
#include "gradcoord/core/text.h"

namespace gradcoord::server {
namespace kubernetes {
namespace {

constexpr std::chrono::seconds kWorkloadTimeout(10);
// Every pod of the workload asks, so they ask ever more rarely.
constexpr std::chrono::seconds kLongestPause(60);

// Calls `attempt` until it gives anything but a passing failure.
absl::Status Insist(const std::function<absl::Status()>& attempt,
                    const std::function<void(const std::string&)>& say) {
  for (std::chrono::seconds pause(1);; pause = std::min(2 * pause, kLongestPause)) {
    absl::Status status = attempt();
    if (!absl::IsUnavailable(status) && !absl::IsAborted(status)) return status;
    say(std::string{status.message()});
    std::this_thread::sleep_for(pause);
  }
}

class Workload {
 public:
  Workload(const Cluster& cluster, const std::string& kind, const std::string& name)
      : name_("the " + kind + " " + Quote(cluster.space + "/" + name)),
        scale_("/apis/apps/v1/namespaces/" + cluster.space + "/" + kind + "s/" + name + "/scale"),
        pods_("/api/v1/namespaces/" + cluster.space + "/pods"),
        api_(cluster, kWorkloadTimeout) {}

  // Unavailable while a pod trains. One that waits for a node has nothing to lose.
  absl::Status CheckFinished() {
    const absl::StatusOr<Json> scale = ReadScale();
    if (!scale.ok()) return scale.status();
    Call call = {"list the pods of " + name_, "GET", pods_};
    call.query = {{"labelSelector", TextAt(*scale, "/status/selector")},
                  {"fieldSelector", "status.phase=Pending,spec.nodeName!="},
                  {"limit", "1"}};
    const absl::StatusOr<Json> list = api_.Send(call);
    if (!list.ok()) return list.status();
    const std::string pod = TextAt(*list, "/items/0/metadata/name");
    if (pod.empty() && TextAt(*list, "/metadata/continue").empty()) return absl::OkStatus();
    return absl::UnavailableError("waiting for the pod " + Quote(pod) + " to finish");
  }

  absl::Status RemovePods() {
    absl::StatusOr<Json> scale = ReadScale();
    if (!scale.ok()) return scale.status();
    (*scale)["spec"] = {{"replicas", 0}};
    return api_.Send({"scale " + name_, "PUT", scale_, *std::move(scale)}).status();
  }

  const std::string& name() const { return name_; }

 private:
  absl::StatusOr<Json> ReadScale() { return api_.Send({"read " + name_, "GET", scale_}); }

  const std::string name_;
  const std::string scale_;
  const std::string pods_;
  ApiClient api_;
};

}  // namespace
}  // namespace kubernetes

absl::Status ScaleToZero(const ScaleToZeroOptions& options,
                         const std::function<void(const std::string&)>& say) {
  const std::pair<std::string, std::string> parts =
      absl::StrSplit(options.workload, absl::MaxSplits('/', 1));
  const auto& [kind, name] = parts;
  if (kind != "deployment" && kind != "statefulset") {
    return absl::InvalidArgumentError("the workload " + Quote(options.workload) +
                                      " is neither deployment/NAME nor statefulset/NAME");
  }
  absl::Status status = kubernetes::CheckLabel("the workload's name", name);
  if (!status.ok()) return status;
  const absl::StatusOr<kubernetes::Cluster> cluster =
      kubernetes::FindCluster(options.credentials, "");
  if (!cluster.ok()) return cluster.status();

  kubernetes::Workload workload(*cluster, kind, name);
  status = kubernetes::Insist([&] { return workload.CheckFinished(); }, say);
  if (!status.ok()) return status;
  say(workload.name() + " has finished, and its pods go in " + FormatDuration(options.after));
  std::this_thread::sleep_for(options.after);
  return kubernetes::Insist([&] { return workload.RemovePods(); }, say);
}

}  // namespace gradcoord::server
