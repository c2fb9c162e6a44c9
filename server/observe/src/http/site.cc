#include "http/site.h"

#include <algorithm>
#include <functional>

#include "assets.h"
#include "gradcoord/core/text.h"
#include "metrics/metrics.h"
#include "metrics/view.h"
#include "page/page.h"

namespace gradcoord::observe {
namespace {

// However many are watching, they take about one part in this many of the coordinator's time.
constexpr int kShare = 20;
constexpr std::chrono::seconds kLongestUse(2);

Response NoAnswer(const absl::Status& why) {
  return {503, "the coordinator does not answer: " + std::string{why.message()} + "\n"};
}

Response Refuse(const access::Gate& gate, const absl::Status& why) {
  const std::string text =
      "the coordinator refused this call: " + std::string{why.message()} + "\n";
  if (!gate.wants_token()) return {403, text};
  return {401, text + "Send a token as a bearer token, or as the password of any user name.\n"};
}

}  // namespace

Response Site::Serve(const Request& request, const ssl_st* tls) {
  const std::string& path = request.path;
  // A probe shows no job, and a load balancer sends it under any name.
  if (path == "/healthz" || path == "/readyz") return Probe(path == "/readyz");
  if (!names_.Has(request.host)) {
    return {421, Quote(request.host) +
                     " is not a name of this coordinator. Use its IP address, or start it with "
                     "--http-name NAME.\n"};
  }
  if (path == "/page.css") return {200, kStyleSheet, "text/css; charset=utf-8"};
  if (path == "/page.js") return {200, kScript, "text/javascript; charset=utf-8"};
  if (path == "/icon.svg") return {200, kIcon, "image/svg+xml"};
  if (path != "/" && path != "/metrics") {
    return {404, "not found; the paths are /, /metrics, /healthz and /readyz\n"};
  }

  JobFilter filter;
  if (const access::Gate* gate = options_.gate.get()) {
    // A browser is not invited to send its token in the clear.
    if (gate->tls() && tls == nullptr) return {403, "refused: use https:// on this same port\n"};
    const absl::StatusOr<access::Pass> pass = gate->AdmitHttp(request.authorization, tls);
    if (!pass.ok()) return Refuse(*gate, pass.status());
    if (!pass->all_jobs()) filter = std::bind_front(&access::Pass::Allows, *pass);
  }

  const std::lock_guard lock(mutex_);
  if (const absl::Status status = RefreshSnapshot(); !status.ok()) return NoAnswer(status);
  const View view(monitor_, snapshot_, filter);
  if (path == "/") return RenderPage(view, request.query);
  return {200, RenderMetrics(view), "text/plain; version=0.0.4; charset=utf-8"};
}

Response Site::Probe(bool readiness) const {
  // No job has this name. The answer is cheap, and shows that the thread which serves rounds runs.
  v1::StatusRequest request;
  request.set_job("\n");
  const absl::StatusOr<v1::StatusReply> reply = options_.status(request);
  if (!reply.ok()) return NoAnswer(reply.status());
  // It can neither take over nor redirect. A leader goes on completing rounds without its store.
  if (readiness && reply->standby() && !reply->store_error().empty()) {
    return {503, "this standby cannot use its store; its log says why\n"};
  }
  return {200, "ok\n"};
}

// Snapshots are made on the thread that serves rounds, so a slow one is used again for a while.
absl::Status Site::RefreshSnapshot() {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point start = Clock::now();
  if (start < expiry_) return absl::OkStatus();

  absl::StatusOr<v1::StatusReply> reply = options_.status({});
  if (!reply.ok()) return reply.status();
  snapshot_ = *std::move(reply);
  // A job may be cut short for the size of the others. Groups are the first to be left out, and
  // with them the sign of a stall.
  for (v1::JobStatus& job : *snapshot_.mutable_jobs()) {
    if (!job.truncated() || snapshot_.jobs_size() == 1) continue;
    v1::StatusRequest request;
    request.set_job(job.name());
    absl::StatusOr<v1::StatusReply> alone = options_.status(request);
    if (alone.ok() && alone->jobs_size() == 1) job.Swap(alone->mutable_jobs(0));
  }
  const Clock::time_point end = Clock::now();
  expiry_ = end + std::min<Clock::duration>((end - start) * kShare, kLongestUse);
  return absl::OkStatus();
}

}  // namespace gradcoord::observe
