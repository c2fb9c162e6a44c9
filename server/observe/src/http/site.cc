#include "http/site.h"

#include <functional>
#include <utility>

#include "metrics/metrics.h"
#include "metrics/view.h"
#include "page/assets.h"
#include "page/page.h"

namespace gradcoord::observe {
namespace {

Response NoAnswer(const absl::Status& why) {
  return {503, "the coordinator does not answer: " + std::string{why.message()} + "\n"};
}

}  // namespace

Site::Site(const CoordinatorLog& log, HttpOptions options)
    : log_(log), options_(std::move(options)), snapshots_(options_.status) {}

Response Site::Serve(const Request& request, const ssl_st* tls) {
  const std::string& path = request.path;
  if (path == "/healthz" || path == "/readyz") return Probe(path == "/readyz");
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
    if (!pass.ok()) return Refuse(pass.status());
    if (!pass->all_jobs()) filter = std::bind_front(&access::Pass::Allows, *pass);
  }
  const auto snapshot = snapshots_.Get();
  if (!snapshot.ok()) return NoAnswer(snapshot.status());

  const std::lock_guard lock(rendering_);
  const View view(log_, **snapshot, std::move(filter), std::chrono::system_clock::now());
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

Response Site::Refuse(const absl::Status& why) const {
  const std::string text =
      "the coordinator refused this call: " + std::string{why.message()} + "\n";
  if (!options_.gate->wants_token()) return {403, text};
  return {.status = 401,
          .body = text + "Send a token as a bearer token, or as the password of any user name.\n",
          .headers = {{"WWW-Authenticate", R"(Basic realm="gradcoord", charset="UTF-8")"}}};
}

}  // namespace gradcoord::observe
