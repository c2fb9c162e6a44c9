// cpp-httplib speaks the protocol, on buffers. Its own server is not used: it puts no limit on a
// request's size or time, a few idle connections take all its threads and so fail a probe, and it
// cannot take HTTPS and a plain probe on one port.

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

class BufferStream final : public httplib::Stream {
 public:
  explicit BufferStream(std::string_view input) : input_(input) {}

  bool is_readable() const override { return true; }
  // Releases of the library differ in which of these they ask for.
  // NOLINTBEGIN(modernize-use-override)
  virtual bool is_writable() const { return true; }
  virtual bool wait_readable() const { return true; }
  virtual bool wait_writable() const { return true; }
  virtual time_t duration() const { return 0; }
  // NOLINTEND(modernize-use-override)
  ssize_t read(char* data, size_t size) override {
    const size_t copied = input_.copy(data, size);
    input_.remove_prefix(copied);
    return static_cast<ssize_t>(copied);
  }
  ssize_t write(const char* data, size_t size) override {
    output_.append(data, size);
    return static_cast<ssize_t>(size);
  }
  void get_remote_ip_and_port(std::string& /*ip*/, int& /*port*/) const override {}
  void get_local_ip_and_port(std::string& /*ip*/, int& /*port*/) const override {}
  socket_t socket() const override { return 0; }

  std::string TakeOutput() { return std::move(output_); }

 private:
  std::string_view input_;
  std::string output_;
};

class Protocol final : public httplib::Server {
 public:
  std::string Answer(std::string_view request) {
    BufferStream stream(request);
    Process(stream);
    return stream.TakeOutput();
  }

 private:
  template <typename Stream>
  void Process(Stream& stream) {
    constexpr bool kClose = true;
    bool closed = false;
    if constexpr (requires { process_request(stream, kClose, closed, nullptr); }) {
      process_request(stream, kClose, closed, nullptr);
    } else {  // Later releases take the addresses of both ends.
      process_request(stream, "", 0, "", 0, kClose, closed, nullptr);
    }
  }
};

// Keeps the headers that matter here. Others would have the library repeat a body for each of many
// ranges, or spend seconds on Brotli.
std::string Simplified(std::string_view head) {
  std::string kept;
  for (const absl::string_view line : absl::StrSplit(std::string{head}, '\n')) {
    if (kept.empty() || absl::StartsWithIgnoreCase(line, "authorization:")) {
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

std::string AnswerHttp(std::string_view head,
                       const std::function<Response(const Request&)>& handler) {
  Protocol protocol;
  protocol.set_default_headers({{"Content-Security-Policy", kPolicy},
                                {"X-Content-Type-Options", "nosniff"},
                                {"Referrer-Policy", "no-referrer"},
                                {"Cache-Control", "no-store"}});
  protocol.set_pre_routing_handler([&](const httplib::Request& in, httplib::Response& out) {
    Response response;
    if (head.size() >= Connection::kHeadBytes) {
      response = {431, "the request's headers are too long\n"};
    } else if (in.method != "GET" && in.method != "HEAD") {
      response = {.status = 405,
                  .body = "this server is read-only; use GET\n",
                  .headers = {{"Allow", "GET, HEAD"}}};
    } else {
      response = handler({in.path,
                          {in.params.begin(), in.params.end()},
                          AsBearer(in.get_header_value("Authorization"))});
    }
    out.status = response.status;
    out.body = std::move(response.body);
    out.set_header("Content-Type", response.type);
    for (const auto& [name, value] : response.headers) out.set_header(name, value);
    return httplib::Server::HandlerResponse::Handled;
  });
  return protocol.Answer(Simplified(head));
}

}  // namespace gradcoord::observe
