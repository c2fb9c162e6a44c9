// cpp-httplib speaks the protocol, on a buffer. connection.h says why it is not given the socket.

#include "http/http.h"

#include <httplib.h>

#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "gradcoord/core/text.h"
#include "http/connection.h"

namespace gradcoord::observe {
namespace {

constexpr const char* kPolicy =
    "default-src 'none'; style-src 'self'; script-src 'self'; connect-src 'self'; img-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'";
constexpr const char* kChallenge = R"(Basic realm="gradcoord", charset="UTF-8")";

class Protocol final : public httplib::Server {
 public:
  // A template, so that only the call that this release of the library has is compiled.
  template <typename Stream = httplib::detail::BufferStream>
  std::string Answer(const std::string& request) {
    Stream stream;  // It is read from the front, and written at the back.
    stream.write(request.data(), request.size());
    constexpr bool kClose = true;
    bool closed = false;
    if constexpr (requires { process_request(stream, kClose, closed, nullptr); }) {
      process_request(stream, kClose, closed, nullptr);
    } else {  // Later releases take the addresses of both ends.
      process_request(stream, "", 0, "", 0, kClose, closed, nullptr);
    }
    return stream.get_buffer().substr(request.size());
  }
};

// Keeps the headers that matter here. Others would have the library repeat a body for each of many
// ranges, or spend seconds on Brotli.
std::string Simplified(const std::string& head) {
  std::string kept;
  for (const absl::string_view line : absl::StrSplit(head, '\n')) {
    if (!kept.empty() && (line.empty() || line == "\r")) break;
    if (kept.empty() || absl::StartsWithIgnoreCase(line, "authorization:") ||
        absl::StartsWithIgnoreCase(line, "host:")) {
      kept += std::string{absl::StripSuffix(line, "\r")} + "\r\n";
    } else if (absl::StartsWithIgnoreCase(line, "accept-encoding:") &&
               absl::StrContains(line, "gzip")) {
      kept += "Accept-Encoding: gzip\r\n";
    }
  }
  return kept + "\r\n";
}

// A browser can send a token only as a password, under any user name.
std::string AsBearer(const std::string& authorization) {
  constexpr absl::string_view kBasic = "Basic ";
  std::string pair;
  if (!absl::StartsWithIgnoreCase(authorization, kBasic) ||
      !absl::Base64Unescape(authorization.substr(kBasic.size()), &pair) ||
      !absl::StrContains(pair, ':')) {
    return authorization;
  }
  const std::string token{Trim(pair.substr(pair.find(':') + 1))};
  return token.empty() ? "" : "Bearer " + token;
}

}  // namespace

std::string AnswerHttp(const std::string& head,
                       const std::function<Response(const Request&)>& handler) {
  Protocol protocol;
  protocol.set_default_headers({{"Content-Security-Policy", kPolicy},
                                {"X-Content-Type-Options", "nosniff"},
                                {"Referrer-Policy", "no-referrer"},
                                {"Cache-Control", "no-store"}});
  protocol.set_pre_routing_handler([&](const httplib::Request& in, httplib::Response& out) {
    Response response;
    if (head.size() >= kHeadBytes) {
      response = {431, "the request's headers are too long\n"};
    } else if (in.method != "GET" && in.method != "HEAD") {
      response = {405, "this server is read-only; use GET\n"};
      out.set_header("Allow", "GET, HEAD");
    } else {
      response = handler({in.path,
                          {in.params.begin(), in.params.end()},
                          AsBearer(in.get_header_value("Authorization")),
                          in.get_header_value("Host")});
    }
    out.status = response.status;
    out.body = std::move(response.body);
    out.set_header("Content-Type", response.type);
    if (response.status == 401) out.set_header("WWW-Authenticate", kChallenge);
    return httplib::Server::HandlerResponse::Handled;
  });
  return protocol.Answer(Simplified(head));
}

}  // namespace gradcoord::observe
