#include "gradcoord/observe/http_server.h"

#include <openssl/ssl.h>
#include <pthread.h>
#include <sys/socket.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <list>
#include <system_error>
#include <thread>
#include <utility>

#include "gradcoord/core/address.h"
#include "gradcoord/core/descriptor.h"
#include "http/connection.h"
#include "http/site.h"
#include "listen.h"

namespace gradcoord::observe {
namespace {

using TlsContext = std::unique_ptr<SSL_CTX, decltype(&SSL_CTX_free)>;

constexpr size_t kConnections = 32;

// Gives each connection a thread, for one request.
class ThreadedServer final : public HttpServer {
 public:
  ThreadedServer(std::unique_ptr<server::Listener> listener, TlsContext tls,
                 const CoordinatorLog& log, HttpOptions options)
      : address_(listener->address().ToString()),
        site_(log, std::move(options)),
        tls_(std::move(tls)),
        listener_(std::move(listener)) {
    listener_->Start([this](int /*listening*/, int connected) { Accept(Descriptor{connected}); });
  }

  ~ThreadedServer() override {
    listener_.reset();
    callers_.clear();
  }

  const std::string& address() const override { return address_; }

 private:
  enum class Stage { kReading, kAnswering, kWriting, kDone };

  struct Caller {
    explicit Caller(Descriptor connected) : socket(std::move(connected)) {}
    ~Caller() {
      shutdown(socket.get(), SHUT_RDWR);
      if (thread.joinable()) thread.join();
    }

    Descriptor socket;
    std::atomic<Stage> stage = Stage::kReading;
    std::thread thread;
  };

  void Accept(Descriptor socket) {
    callers_.remove_if([](const Caller& caller) { return caller.stage == Stage::kDone; });
    if (callers_.size() == kConnections && !DropOldest(Stage::kReading) &&
        !DropOldest(Stage::kWriting)) {
      return;
    }
    Caller& caller = callers_.emplace_back(std::move(socket));
    try {
      caller.thread = std::thread([this, &caller] { Serve(caller); });
    } catch (const std::system_error&) {
      callers_.pop_back();  // Out of threads. Training matters more than this caller.
    }
  }

  // Makes room, so that idle or slow peers cannot keep out a probe.
  bool DropOldest(Stage stage) {
    const auto oldest = std::ranges::find_if(
        callers_, [stage](const Caller& caller) { return caller.stage == stage; });
    if (oldest == callers_.end()) return false;
    callers_.erase(oldest);
    return true;
  }

  void Serve(Caller& caller) {
    // OpenSSL's writes to a closed socket would raise SIGPIPE.
    sigset_t pipe;
    sigemptyset(&pipe);
    sigaddset(&pipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &pipe, nullptr);

    Connection connection(caller.socket.get());
    if (const std::optional<std::string> head = connection.ReadHead(tls_.get())) {
      caller.stage = Stage::kAnswering;
      const std::string response = AnswerHttp(
          *head, [&](const Request& request) { return site_.Serve(request, connection.tls()); });
      caller.stage = Stage::kWriting;
      connection.Finish(response);
    }
    shutdown(caller.socket.get(), SHUT_RDWR);
    caller.stage = Stage::kDone;
  }

  const std::string address_;
  Site site_;
  const TlsContext tls_;       // It refers to the gate, which the site keeps.
  std::list<Caller> callers_;  // Oldest first. Only the listener's thread changes it.
  std::unique_ptr<server::Listener> listener_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const std::string& listen,
                                                              const Monitor& monitor,
                                                              HttpOptions options) {
  const std::optional<Address> address = ParseAddress(listen);
  if (!address) return absl::InvalidArgumentError("cannot serve HTTP: " + BadAddress(listen));
  const std::string cannot = "cannot serve HTTP on " + address->ToString() + ": ";
  if (!options.status) return absl::InvalidArgumentError(cannot + "it has no source of status");

  TlsContext tls(nullptr, SSL_CTX_free);
  if (options.gate != nullptr && options.gate->tls()) {
    tls.reset(SSL_CTX_new(TLS_server_method()));
    if (tls == nullptr) return absl::UnavailableError(cannot + "OpenSSL did not start");
    options.gate->ServeTls(*tls);
  }
  absl::StatusOr<std::unique_ptr<server::Listener>> listener = server::Listener::Bind(*address);
  if (!listener.ok()) {
    return absl::UnavailableError(cannot + std::string{listener.status().message()});
  }
  return std::make_unique<ThreadedServer>(*std::move(listener), std::move(tls), monitor.log(),
                                          std::move(options));
}

}  // namespace gradcoord::observe
