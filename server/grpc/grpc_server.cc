// The gRPC shell around the Coordinator: one completion queue and one lock for all calls. One
// thread serves them, and helpers join it when there are many. Others only accept connections and
// wait for the store.

#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <algorithm>
#include <climits>
#include <future>
#include <thread>
#include <utility>

#include "advertise.h"
#include "gradcoord/access/grpc.h"
#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "gradcoord/core/token.h"
#include "gradcoord/proto/grpc_fork.h"
#include "gradcoord/proto/grpc_log.h"
#include "gradcoord/server/server.h"
#include "helper_threads.h"
#include "listen.h"
#include "status_calls.h"
#include "stream_calls.h"
#include "task_queue.h"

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
  explicit GrpcServer(std::unique_ptr<Listener> listener)
      : address_(listener->address().ToString()), listener_(std::move(listener)) {}

  ~GrpcServer() override {
    listener_.reset();
    if (thread_.joinable()) {
      tasks_->Post([this] { BeginStop(); });
      thread_.join();
    }
    tasks_->Close();
    if (server_) server_->Shutdown(gpr_now(GPR_CLOCK_MONOTONIC));
    queue_->Shutdown();
    void* tag = nullptr;
    bool ok = false;
    while (queue_->Next(&tag, &ok)) {
    }
  }

  absl::Status Serve(const Config& config, const ServerOptions& options) {
    gate_ = options.gate;
    threads_ = options.threads;
    longest_postponement_ = config.silence_timeout / 8;
    workers_per_thread_ = options.workers_per_thread;
    if (!Build(config.silence_timeout)) {
      return absl::UnavailableError("cannot listen on " + address_ + ": gRPC did not start");
    }
    host_.emplace(config, options, [this] { tasks_->Post([this] { Refresh(); }); });
    const Serving serving = {service_, *queue_, *gate_, *host_, now_};
    streams_.emplace(serving);
    status_calls_.emplace(serving);
    std::future<absl::Status> started = starting_->get_future();
    thread_ = std::thread([this] { Run(); });
    if (absl::Status status = started.get(); !status.ok()) return status;
    // Only now, so that workers who wait for a restart are not turned away during the takeover.
    listener_->Start([this](int listening, int connected) {
      Acceptor::NewConnectionParameters connection{listening, connected};
      acceptor_->HandleNewConnection(&connection);
    });
    return absl::OkStatus();
  }

  const std::string& address() const override { return address_; }

  int workers() const override { return streams_->workers(); }

  std::optional<Error> last_error() const override { return host_->last_error(); }

  absl::StatusOr<v1::StatusReply> Status(const v1::StatusRequest& request) override {
    const auto promise = std::make_shared<std::promise<v1::StatusReply>>();
    std::future<v1::StatusReply> reply = promise->get_future();
    tasks_->Post([this, promise, request] { promise->set_value(host_->Status(request, now_)); });
    if (reply.wait_for(kStatusTimeout) == std::future_status::ready) return reply.get();
    return absl::UnavailableError("the coordinator has not answered for " +
                                  FormatDuration(kStatusTimeout));
  }

 private:
  // A connection that has no stream for `idle` is closed, or a frozen peer would hold it for ever.
  bool Build(Time idle) {
    grpc::ServerBuilder builder;
    acceptor_ = builder.experimental().AddExternalConnectionAcceptor(
        grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
        access::Credentials(gate_));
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
    standard_services_.emplace(builder, gate_);
    queue_ = builder.AddCompletionQueue();
    tasks_.emplace(*queue_);
    server_ = builder.BuildAndStart();
    return server_ != nullptr;
  }

  void Run() {
    HelperThreads helpers(mutex_, [this](ServerLock& lock) { Turn(lock); });
    ServerLock lock(mutex_);
    streams_->Start();
    status_calls_->Start();
    standard_services_->Start(*queue_);
    next_tick_ = now_ = clock_.Now();
    Refresh();
    while (!IsDone()) {
      helpers.Want(std::min(threads_ - 1, streams_->workers() / workers_per_thread_));
      Turn(lock);
    }
  }

  // Waits for one event, or until there is other work, and does what follows from it.
  void Turn(ServerLock& lock) {
    const Time wait = streams_->has_postponed() ? Time::zero() : next_tick_ - now_;
    lock.unlock();
    void* tag = nullptr;
    bool ok = false;
    const gpr_timespec deadline = gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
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
    const bool overdue = now_ - streams_->postponed_since() >= longest_postponement_;
    if (!idle && !overdue && now_ < next_postponed_) return;
    const Time start = clock_.Now();
    streams_->HandlePostponed();
    now_ = clock_.Now();
    next_postponed_ = now_ + (now_ - start);
  }

  void Refresh() {
    if (const Message goodbye = host_->Refresh(now_)) streams_->DismissAll(goodbye);
    streams_->Flush();
    if (starting_ && host_->started()) {
      standard_services_->OnTick(now_, host_->leading());
      std::exchange(starting_, std::nullopt)->set_value(*host_->started());
    }
  }

  void Tick() {
    host_->coordinator().OnTick(now_);
    streams_->Flush();
    streams_->Tick();
    status_calls_->Tick();
    standard_services_->OnTick(now_, host_->leading());
  }

  void BeginStop() {
    stop_at_ = now_;
    if (!host_->has_store()) return;
    stop_at_ = now_ + kSuccessorWait + kGoodbyeWait;
    host_->HandOver(kSuccessorWait, now_);
    streams_->Flush();
  }

  bool IsDone() const { return stop_at_ && (now_ >= *stop_at_ || streams_->workers() == 0); }

  const proto::GrpcUse use_;
  const std::string address_;
  std::unique_ptr<Listener> listener_;
  std::shared_ptr<access::Gate> gate_;
  std::unique_ptr<Acceptor> acceptor_;
  Time longest_postponement_{};
  int threads_ = 1;
  int workers_per_thread_ = 1;

  // Calls are destroyed before the server, and the server before its queue and service. The host's
  // threads post to the mailbox until it is destroyed.
  Service service_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::Server> server_;
  std::optional<access::StandardServices> standard_services_;
  std::optional<TaskQueue> tasks_;
  std::optional<Host> host_;
  std::optional<StreamCalls> streams_;
  std::optional<StatusCalls> status_calls_;

  ServerMutex mutex_;
  RunningClock clock_;
  Time now_{};
  Time next_tick_{};
  Time next_postponed_{};
  std::optional<std::promise<absl::Status>> starting_{std::in_place};
  std::optional<Time> stop_at_;
  std::thread thread_;
};

// Checks the options, and fills in the gate.
absl::Status Complete(ServerOptions& options) {
  const std::string token(Trim(options.token));
  if (auto problem = CheckToken(token)) return absl::InvalidArgumentError(*problem);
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
  const std::optional<Address> address = ParseAddress(listen);
  if (!address) return absl::InvalidArgumentError("cannot listen: " + BadAddress(listen));
  const std::string cannot = "cannot listen on " + address->ToString() + ": ";
  ServerOptions complete = options;
  if (const absl::Status status = Complete(complete); !status.ok()) {
    return absl::InvalidArgumentError(cannot + std::string{status.message()});
  }
  if (auto problem = proto::CheckGrpcAfterFork()) return absl::UnavailableError(cannot + *problem);
  absl::StatusOr<std::unique_ptr<Listener>> listener = Listener::Bind(*address);
  if (!listener.ok()) {
    return absl::UnavailableError(cannot + std::string{listener.status().message()});
  }
  if (options.store) {
    const auto advertised = AdvertisedAddress(options.advertise, (*listener)->address());
    if (!advertised.ok()) return advertised.status();
    complete.advertise = *advertised;
  }
  proto::QuietGrpcLog();
  auto server = std::make_unique<GrpcServer>(*std::move(listener));
  if (absl::Status status = server->Serve(config, complete); !status.ok()) return status;
  return server;
}

}  // namespace gradcoord::server
