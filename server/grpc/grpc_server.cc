// The gRPC shell around the Coordinator: one completion queue and one lock for all calls. One
// thread serves them, and helpers join it when there are many. Others only accept connections and
// wait for the store.

#include <grpcpp/alarm.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <algorithm>
#include <climits>
#include <condition_variable>
#include <stop_token>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "gradcoord/access/grpc.h"
#include "gradcoord/core/address.h"
#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "gradcoord/proto/grpc_fork.h"
#include "gradcoord/server/server.h"
#include "listen.h"
#include "status_calls.h"
#include "stream_calls.h"

namespace gradcoord::server {
namespace {

using Acceptor = grpc::experimental::ExternalConnectionAcceptor;

constexpr int kStreamsPerConnection = 128;
constexpr Time kStatusTimeout = std::chrono::seconds(5);
constexpr Time kShortestLease = std::chrono::milliseconds(100);
// On the way out: how long to look for a successor to name, and then for workers to hear of it.
constexpr Time kSuccessorWait = std::chrono::milliseconds(600);
constexpr Time kGoodbyeWait = std::chrono::milliseconds(400);

class GrpcServer final : public Server {
 public:
  GrpcServer(std::unique_ptr<Listener> listener, const Config& config, ServerOptions options)
      : config_(config),
        options_(std::move(options)),
        address_(listener->address().ToString()),
        listener_(std::move(listener)) {}

  ~GrpcServer() override {
    listener_.reset();
    if (thread_.request_stop()) {
      Wake();
      thread_.join();
    }
    helpers_.clear();
    if (server_) server_->Shutdown(gpr_now(GPR_CLOCK_MONOTONIC));
    host_.reset();  // Its threads call Wake, which needs the queue.
    queue_->Shutdown();
    void* tag = nullptr;
    bool ok = false;
    while (queue_->Next(&tag, &ok)) {
    }
  }

  // No worker of an earlier coordinator can be looking for a port that was chosen just now.
  absl::Status Serve(bool new_port) {
    if (!Build(config_.silence_timeout)) {
      return absl::UnavailableError("cannot listen on " + address_ + ": gRPC did not start");
    }
    ServerLock lock(mutex_);
    host_.emplace(config_, options_, [this] { Wake(); });
    if (!options_.store && !new_port) host_->coordinator().ExpectWorkers(now_);
    const Serving serving = {service_, *queue_, *options_.gate, *host_, now_};
    streams_.emplace(serving, config_.silence_timeout);
    status_calls_.emplace(serving);
    standard_services_->Start(*queue_);
    while (!host_->started()) Turn(lock);
    if (!host_->started()->ok()) return *host_->started();
    standard_services_->OnTick(now_, host_->leading());
    thread_ = std::jthread([this](const std::stop_token& stop) { Run(stop); });
    // Only now, so that workers who wait for a restart are not turned away during the takeover.
    listener_->Start([this](int listening, int connected) {
      Acceptor::NewConnectionParameters connection{listening, connected};
      acceptor_->HandleNewConnection(&connection);
    });
    return absl::OkStatus();
  }

  const std::string& address() const override { return address_; }

  int workers() const override { return streams_->workers(); }

  std::optional<Error> last_error() const override {
    const ServerLock lock(mutex_);
    return host_->last_error();
  }

  absl::StatusOr<v1::StatusReply> Status(const v1::StatusRequest& request) override {
    const ServerLock lock(mutex_, std::chrono::system_clock::now() + kStatusTimeout);
    if (lock) return host_->Status(request, clock_.Now());
    return absl::UnavailableError("the coordinator has not answered for " +
                                  FormatDuration(kStatusTimeout));
  }

 private:
  // A connection that has no stream for `idle` is closed, or a frozen peer would hold it for ever.
  bool Build(Time idle) {
    grpc::ServerBuilder builder;
    acceptor_ = builder.experimental().AddExternalConnectionAcceptor(
        grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
        access::Credentials(options_.gate));
    const int idle_ms = static_cast<int>(std::clamp<int64_t>(idle.count() / 1000, 1, INT_MAX));
    builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, idle_ms);
    builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, idle_ms);
    builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, kStreamsPerConnection);
    builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
    // Its pings cost as much as a round's messages, which are too small to gain from them.
    builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
    builder.SetMaxReceiveMessageSize(limits::kRequestBytes);
    // gRPC inflates a compressed message before it checks the size.
    builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
    builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
    builder.RegisterService(&service_);
    standard_services_ = access::StandardServices::Register(builder, options_.gate);
    queue_ = builder.AddCompletionQueue();
    server_ = builder.BuildAndStart();
    return server_ != nullptr;
  }

  // Has Refresh called soon. Thread-safe. An alarm's tag comes even if it is destroyed first.
  void Wake() { grpc::Alarm().Set(queue_.get(), gpr_inf_past(GPR_CLOCK_MONOTONIC), &on_wake_); }

  void Run(const std::stop_token& stop) {
    ServerLock lock(mutex_);
    while (!stop.stop_requested()) {
      WantHelpers(std::min(options_.threads - 1, workers() / options_.workers_per_thread));
      Turn(lock);
    }
    if (options_.store) {
      const Time end = now_ + kSuccessorWait + kGoodbyeWait;
      host_->HandOver(kSuccessorWait, now_);
      while (now_ < end && workers() > 0) Turn(lock);
    }
    WantHelpers(0);
  }

  // If the system has no more threads, those at hand do the work.
  void WantHelpers(size_t helpers) {
    if (std::exchange(wanted_helpers_, helpers) >= helpers) return;
    more_helpers_wanted_.notify_all();
    try {
      while (helpers_.size() < helpers) {
        helpers_.emplace_back(std::bind_front(&GrpcServer::Help, this), helpers_.size());
      }
    } catch (const std::system_error&) {
      wanted_helpers_ = helpers_.size();  // The next call tries again.
    }
  }

  // A thread that waits in the completion queue slows a small job's rounds, so a helper that is not
  // wanted sleeps outside it.
  void Help(const std::stop_token& stop, size_t index) {
    ServerLock lock(mutex_);
    const auto wanted = [&] { return index < wanted_helpers_; };
    while (more_helpers_wanted_.wait(lock, stop, wanted)) Turn(lock);
  }

  // Waits for one event, or until there is other work, and does what follows from it.
  void Turn(ServerLock& lock) {
    const Time wait = streams_->has_postponed() ? Time::zero() : next_tick_ - now_;
    lock.unlock();
    void* tag = nullptr;
    bool ok = false;
    // gRPC rounds a deadline up to a millisecond, and would sleep until one that is now.
    const gpr_timespec deadline =
        wait <= Time::zero() ? gpr_inf_past(GPR_CLOCK_MONOTONIC)
                             : gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                                            gpr_time_from_micros(wait.count(), GPR_TIMESPAN));
    const bool got = queue_->AsyncNext(&tag, &ok, deadline) == grpc::CompletionQueue::GOT_EVENT;
    lock.lock();
    now_ = clock_.Now();
    // A tick is always due after the process was stopped, so it finds its lease gone at once.
    const bool due = now_ >= next_tick_;
    if (due) Refresh();
    if (got) {
      const Tag handler = *static_cast<Tag*>(tag);  // A copy: it may destroy the tag's owner.
      handler(ok);
    }
    if (streams_->has_postponed()) OfferPostponed(/*idle=*/!got && !mutex_.contended());
    if (due) {
      next_tick_ = now_ + Coordinator::kTick;
      Tick();
    }
    streams_->StartDue(lock);
  }

  // Large messages get the idle time, and at least half of a busy server's. Their senders'
  // heartbeats wait behind them, so overdue ones take all that they need.
  void OfferPostponed(bool idle) {
    const bool overdue = now_ - streams_->postponed_since() >= config_.silence_timeout / 8;
    if (!idle && !overdue && now_ < next_postponed_) return;
    const Time start = clock_.Now();
    streams_->HandlePostponed();
    now_ = clock_.Now();
    next_postponed_ = now_ + (now_ - start);
  }

  void Refresh() {
    if (const Message goodbye = host_->Refresh(now_)) streams_->DismissAll(goodbye);
    streams_->Flush();
  }

  void Tick() {
    host_->coordinator().OnTick(now_);
    streams_->Flush();
    streams_->Tick();
    status_calls_->Tick();
    standard_services_->OnTick(now_, host_->leading());
  }

  const proto::GrpcUse use_;
  const Config config_;
  const ServerOptions options_;
  const std::string address_;
  std::unique_ptr<Listener> listener_;
  std::unique_ptr<Acceptor> acceptor_;

  // Calls are destroyed before the server, and the server before its queue and service.
  Service service_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<access::StandardServices> standard_services_;
  std::optional<Host> host_;
  std::optional<StreamCalls> streams_;
  std::optional<StatusCalls> status_calls_;

  mutable ServerMutex mutex_;
  RunningClock clock_;
  Time now_{};
  Time next_tick_{};
  Time next_postponed_{};
  Tag on_wake_ = [this](bool /*ok*/) { Refresh(); };
  size_t wanted_helpers_ = 0;
  std::condition_variable_any more_helpers_wanted_;
  std::vector<std::jthread> helpers_;
  std::jthread thread_;
};

// Checks the options, and fills in the gate.
absl::Status Complete(ServerOptions& options) {
  const std::string token(Trim(options.token));
  if (options.store && options.lease_duration < kShortestLease) {
    return absl::InvalidArgumentError("the lease's duration is " +
                                      FormatDuration(options.lease_duration) +
                                      "; it must be at least " + FormatDuration(kShortestLease));
  }
  if (options.threads < 1 || options.workers_per_thread < 1) {
    return absl::InvalidArgumentError("threads and workers_per_thread must be at least 1");
  }
  if (options.gate) {
    return token.empty()
               ? absl::OkStatus()
               : absl::InvalidArgumentError("give the token to the gate, if there is one");
  }
  const auto gate = access::Gate::Open({.token = token});
  if (gate.ok()) options.gate = *gate;
  return gate.status();
}

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const std::string& listen,
                                                      const Config& config,
                                                      const ServerOptions& options) {
  const std::string cannot = "cannot listen on " + Printable(Trim(listen), 300) + ": ";
  ServerOptions complete = options;
  if (const absl::Status status = Complete(complete); !status.ok()) {
    return absl::InvalidArgumentError(cannot + std::string{status.message()});
  }
  if (absl::Status status = complete.gate->CheckListening(listen); !status.ok()) return status;
  auto listener = Listener::Bind("listen", listen);
  if (!listener.ok()) return listener.status();
  if (auto problem = proto::CheckGrpcAfterFork()) return absl::UnavailableError(cannot + *problem);
  if (options.store) {
    const auto advertised = (*listener)->Advertised(options.advertise);
    if (!advertised.ok()) return advertised.status();
    complete.advertise = *advertised;
  }
  auto server = std::make_unique<GrpcServer>(*std::move(listener), config, complete);
  const bool new_port = ParseAddress(listen).value_or(Address()).port == 0;
  if (absl::Status status = server->Serve(new_port); !status.ok()) return status;
  return server;
}

}  // namespace gradcoord::server
