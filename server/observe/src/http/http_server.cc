#include "gradcoord/observe/http_server.h"

#include <openssl/ssl.h>
#include <sys/socket.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <list>
#include <system_error>
#include <thread>
#include <utility>

#include "gradcoord/core/descriptor.h"
#include "http/connection.h"
#include "http/site.h"
#include "listen.h"

namespace gradcoord::observe {
namespace {

using TlsContext = std::unique_ptr<SSL_CTX, decltype(&SSL_CTX_free)>;

constexpr size_t kConnections = 32;

// Gives each connection a thread, for one request. In cpp-httplib's pool of threads, a probe would
// wait behind idle connections.
class ThreadedServer final : public HttpServer {
 public:
  ThreadedServer(std::unique_ptr<server::Listener> listener, TlsContext tls, const Monitor& monitor,
                 HttpOptions options)
      : site_(listener->address().ToString(), monitor, std::move(options)),
        tls_(std::move(tls)),
        listener_(std::move(listener)) {
    listener_->Start([this](int /*listening*/, int connected) { Accept(Descriptor{connected}); });
  }

  std::string address() const override { return listener_->address().ToString(); }

 private:
  // When there is no room, the oldest caller at the first of these is dropped, so that idle or slow
  // peers cannot keep out a probe.
  enum class Stage { kReading, kWriting, kAnswering, kDone };

  struct Caller {
    explicit Caller(Descriptor connected) : socket(std::move(connected)) {}
    // This wakes the thread, which is then joined.
    ~Caller() { shutdown(socket.get(), SHUT_RDWR); }

    Descriptor socket;
    std::atomic<Stage> stage = Stage::kReading;
    std::jthread thread;
  };

  void Accept(Descriptor socket) {
    callers_.remove_if([](const Caller& caller) { return caller.stage == Stage::kDone; });
    if (callers_.size() == kConnections) {
      const auto dropped = std::ranges::min_element(
          callers_, {}, [](const Caller& caller) { return caller.stage.load(); });
      if (dropped->stage == Stage::kAnswering) return;
      callers_.erase(dropped);
    }
    Caller& caller = callers_.emplace_back(std::move(socket));
    try {
      caller.thread = std::jthread([this, &caller] { Serve(caller); });
    } catch (const std::system_error&) {
      callers_.pop_back();  // Out of threads. Training matters more than this caller.
    }
  }

  void Serve(Caller& caller) {
    ServeConnection(caller.socket.get(), tls_.get(), [&](const std::string& head, const SSL* tls) {
      caller.stage = Stage::kAnswering;
      std::string response =
          AnswerHttp(head, [&](const Request& request) { return site_.Serve(request, tls); });
      caller.stage = Stage::kWriting;
      return response;
    });
    shutdown(caller.socket.get(), SHUT_RDWR);
    caller.stage = Stage::kDone;
  }

  Site site_;
  const TlsContext tls_;       // It refers to the gate, which the site keeps.
  std::list<Caller> callers_;  // Oldest first. Only the listener's thread changes it.
  std::unique_ptr<server::Listener> listener_;  // Last, so that it stops first.
};

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const std::string& listen,
                                                              const Monitor& monitor,
                                                              HttpOptions options) {
  if (options.gate != nullptr) {
    if (absl::Status status = options.gate->CheckListening(listen); !status.ok()) return status;
  }
  auto listener = server::Listener::Bind("serve HTTP", listen);
  if (!listener.ok()) return listener.status();
  // OpenSSL's writes to a closed socket would raise it. cpp-httplib does this too, but later.
  std::signal(SIGPIPE, SIG_IGN);

  TlsContext tls(nullptr, SSL_CTX_free);
  if (options.gate != nullptr && options.gate->tls()) {
    tls.reset(SSL_CTX_new(TLS_server_method()));
    if (tls == nullptr) return absl::UnavailableError("cannot serve HTTPS: OpenSSL did not start");
    options.gate->ServeTls(*tls);
  }
  return std::make_unique<ThreadedServer>(*std::move(listener), std::move(tls), monitor,
                                          std::move(options));
}

}  // namespace gradcoord::observe
