// The gRPC shell around the Coordinator: one completion queue and one thread for all streams. A
// second thread only accepts connections.

#include <grpcpp/alarm.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <utility>

#include "access.h"
#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "gradcoord/core/token.h"
#include "gradcoord/proto/grpc_fork.h"
#include "gradcoord/proto/grpc_log.h"
#include "gradcoord/server/coordinator.h"
#include "gradcoord/server/server.h"
#include "gradcoord/v1/coordinator.grpc.pb.h"
#include "listen.h"
#include "log.h"

namespace gradcoord::server {
namespace {

// Raw, so that a reply to many ranks is serialised once, and a bad request gets an answer.
using Service = v1::Coordinator::WithRawMethod_Attach<
    v1::Coordinator::WithAsyncMethod_GetStatus<v1::Coordinator::Service>>;

using Acceptor = grpc::experimental::ExternalConnectionAcceptor;

// A stream is not read while this much waits to be written to it, so a slow reader costs only so
// much memory, and is in the end evicted as silent.
constexpr size_t kBacklogBytes = size_t{1} << 20;
constexpr size_t kMessageOverheadBytes = 1024;
// How long a dismissed stream, or a status reply, gets to be read.
constexpr Time kLinger = std::chrono::seconds(5);
constexpr int kAcceptsPosted = 32;
constexpr size_t kStatusCalls = 8;
constexpr int kStreamsPerConnection = 128;

// What the completion queue hands back.
using Tag = std::function<void(bool ok)>;

struct Stream {
  StreamId id = 0;
  grpc::ServerContext context;
  grpc::ServerAsyncReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer> call{&context};
  Tag accepted, read, written;
  grpc::ByteBuffer incoming;
  std::deque<grpc::ByteBuffer> outgoing;
  size_t backlog_bytes = 0;
  bool reading = false;
  bool writing = false;  // Or finishing.
  bool finished = false;
  bool admitted = false;
  std::optional<Time> closing_since;
  grpc::Status status;  // What it finishes with.
};

struct StatusCall {
  grpc::ServerContext context;
  v1::StatusRequest request;
  grpc::ServerAsyncResponseWriter<v1::StatusReply> responder{&context};
  Tag accepted, finished;
  std::optional<Time> replying_since;
};

size_t CostOf(const grpc::ByteBuffer& bytes) { return bytes.Length() + kMessageOverheadBytes; }

class GrpcServer final : public Server {
 public:
  GrpcServer(const Config& config, const ServerOptions& options, std::unique_ptr<Listener> listener)
      : coordinator_(config),
        token_(Trim(options.token)),
        log_(options.log),
        address_(listener->address().ToString()),
        listener_(std::move(listener)) {}

  ~GrpcServer() override {
    listener_.reset();
    if (thread_.joinable()) {
      stopping_ = true;
      wake_.Set(queue_.get(), gpr_now(GPR_CLOCK_MONOTONIC), &woken_);
      thread_.join();
    }
    if (server_) server_->Shutdown(gpr_now(GPR_CLOCK_MONOTONIC));
    queue_->Shutdown();
    void* tag = nullptr;
    bool ok = false;
    while (queue_->Next(&tag, &ok)) {
    }
  }

  // A connection that has no stream for `idle` is closed, or a frozen peer would hold it for ever.
  bool Serve(Time idle) {
    grpc::ServerBuilder builder;
    acceptor_ = builder.experimental().AddExternalConnectionAcceptor(
        grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
        grpc::InsecureServerCredentials());
    const int idle_ms = static_cast<int>(std::clamp<int64_t>(idle.count() / 1000, 1, INT_MAX));
    builder.AddChannelArgument(GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, idle_ms);
    builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, idle_ms);
    builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS, kStreamsPerConnection);
    builder.AddChannelArgument(GRPC_ARG_ENABLE_CHANNELZ, 0);
    builder.SetMaxReceiveMessageSize(limits::kRequestBytes);
    // gRPC inflates a compressed message before it checks the size.
    builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
    builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
    builder.RegisterService(&service_);
    queue_ = builder.AddCompletionQueue();
    server_ = builder.BuildAndStart();
    if (!server_) return false;
    thread_ = std::thread([this] { Run(); });
    listener_->Start([this](int listening, int connected) {
      Acceptor::NewConnectionParameters connection{listening, connected};
      acceptor_->HandleNewConnection(&connection);
    });
    return true;
  }

  const std::string& address() const override { return address_; }

  int workers() const override { return workers_; }

  std::optional<Error> last_error() const override {
    const std::lock_guard lock(last_error_mutex_);
    return last_error_;
  }

 private:
  void Run() {
    for (int i = 0; i < kAcceptsPosted; ++i) AcceptStream();
    for (std::unique_ptr<StatusCall>& call : status_calls_) AcceptStatus(call);
    Time next_tick = clock_.Now() + Coordinator::kTick;
    while (!stopping_) {
      void* tag = nullptr;
      bool ok = false;
      const gpr_timespec deadline =
          gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                       gpr_time_from_micros((next_tick - now_).count(), GPR_TIMESPAN));
      const bool got = queue_->AsyncNext(&tag, &ok, deadline) == grpc::CompletionQueue::GOT_EVENT;
      now_ = clock_.Now();
      if (got) {
        const Tag handler = *static_cast<Tag*>(tag);  // A copy: it may destroy the tag's owner.
        handler(ok);
      }
      if (now_ >= next_tick) {
        next_tick = now_ + Coordinator::kTick;
        Tick();
      }
    }
  }

  void Tick() {
    coordinator_.OnTick(now_);
    Flush();
    const auto overdue = [&](std::optional<Time> since) {
      return since && now_ - *since > kLinger;
    };
    for (const auto& [id, stream] : streams_) {
      if (overdue(stream->closing_since)) stream->context.TryCancel();
    }
    for (const std::unique_ptr<StatusCall>& call : status_calls_) {
      if (overdue(call->replying_since)) call->context.TryCancel();
    }
  }

  void AcceptStream() {
    const StreamId id = ++last_stream_;
    Stream* stream = (streams_[id] = std::make_unique<Stream>()).get();
    stream->id = id;
    stream->accepted = [this, stream](bool ok) { OnAccepted(*stream, ok); };
    stream->read = [this, stream](bool ok) { OnRead(*stream, ok); };
    stream->written = [this, stream](bool ok) { OnWritten(*stream, ok); };
    service_.RequestAttach(&stream->context, &stream->call, queue_.get(), queue_.get(),
                           &stream->accepted);
  }

  void OnAccepted(Stream& stream, bool ok) {
    AcceptStream();
    if (ok) stream.status = Admit(stream.context, token_);
    stream.admitted = ok && stream.status.ok();
    if (stream.admitted) {
      ++workers_;
      coordinator_.OnOpen(stream.id, now_);
    } else {
      stream.closing_since = now_;
      stream.finished = !ok;
    }
    Settle(stream);
  }

  void OnRead(Stream& stream, bool ok) {
    stream.reading = false;
    if (!ok) {
      Close(stream);
    } else if (v1::WorkerMessage message;
               grpc::SerializationTraits<v1::WorkerMessage>::Deserialize(&stream.incoming, &message)
                   .ok()) {
      coordinator_.OnMessage(stream.id, message, now_);
    } else {
      coordinator_.OnUnparsable(stream.id, now_);
    }
    Settle(stream);
  }

  void OnWritten(Stream& stream, bool ok) {
    stream.writing = false;
    if (!stream.finished) {
      stream.backlog_bytes -= CostOf(stream.outgoing.front());
      stream.outgoing.pop_front();
    }
    if (!ok) {
      // Reading goes on, so that a Leave sent just before the peer went away still counts.
      stream.outgoing.clear();
      stream.backlog_bytes = 0;
    }
    Settle(stream);
  }

  void Close(Stream& stream) {
    coordinator_.OnClose(stream.id, now_);
    if (!stream.closing_since) stream.closing_since = now_;
  }

  // After an event of `stream`: starts what can start, and frees the stream when it is done.
  void Settle(Stream& stream) {
    Flush();
    Write(stream);
    if (!stream.reading && !stream.closing_since && stream.backlog_bytes < kBacklogBytes) {
      stream.reading = true;
      stream.call.Read(&stream.incoming, &stream.read);
    }
    if (!stream.finished || stream.reading || stream.writing) return;
    if (stream.admitted) --workers_;
    streams_.erase(StreamId{stream.id});
  }

  void Write(Stream& stream) {
    if (stream.writing || stream.finished) return;
    if (!stream.outgoing.empty()) {
      stream.writing = true;
      stream.call.Write(stream.outgoing.front(), &stream.written);
    } else if (stream.closing_since) {
      stream.writing = stream.finished = true;
      stream.call.Finish(stream.status, &stream.written);
    }
  }

  void Flush() {
    Output& output = coordinator_.output();
    const v1::CoordinatorMessage* serialised = nullptr;
    grpc::ByteBuffer bytes;
    for (const Output::Send& send : output.sends) {
      if (send.message.get() != serialised) {
        serialised = send.message.get();
        const grpc::Slice slice(serialised->SerializeAsString());
        bytes = grpc::ByteBuffer(&slice, 1);
      }
      Stream& stream = *streams_.at(send.stream);
      stream.outgoing.push_back(bytes);
      stream.backlog_bytes += CostOf(bytes);
      if (send.message->has_goodbye()) stream.closing_since = now_;
      Write(stream);
    }
    for (Output::Notice& notice : output.notices) {
      if (log_) Log(notice.warning, notice.text);
      const std::lock_guard lock(last_error_mutex_);
      if (notice.error) last_error_ = std::move(notice.error);
    }
    output.sends.clear();
    output.notices.clear();
  }

  // Only so many status calls are served at once, which bounds the memory of their replies.
  void AcceptStatus(std::unique_ptr<StatusCall>& slot) {
    slot = std::make_unique<StatusCall>();
    slot->finished = [this, &slot](bool /*ok*/) { AcceptStatus(slot); };
    slot->accepted = [this, &slot](bool ok) {
      if (!ok) return AcceptStatus(slot);
      slot->replying_since = now_;
      if (const grpc::Status status = Admit(slot->context, token_); !status.ok()) {
        return slot->responder.FinishWithError(status, &slot->finished);
      }
      slot->responder.Finish(coordinator_.Status(slot->request, now_), grpc::Status::OK,
                             &slot->finished);
    };
    service_.RequestGetStatus(&slot->context, &slot->request, &slot->responder, queue_.get(),
                              queue_.get(), &slot->accepted);
  }

  Coordinator coordinator_;
  const std::string token_;
  const bool log_;
  RunningClock clock_;
  Time now_{};
  std::string address_;
  std::unique_ptr<Listener> listener_;
  std::unique_ptr<Acceptor> acceptor_;

  // Calls are destroyed before the server, and the server before its queue and service.
  Service service_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::Server> server_;
  std::unordered_map<StreamId, std::unique_ptr<Stream>> streams_;
  StreamId last_stream_ = 0;
  std::array<std::unique_ptr<StatusCall>, kStatusCalls> status_calls_;

  mutable std::mutex last_error_mutex_;
  std::optional<Error> last_error_;

  std::atomic<int> workers_ = 0;
  std::atomic<bool> stopping_ = false;
  grpc::Alarm wake_;
  Tag woken_ = [](bool /*ok*/) {};
  std::thread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const std::string& listen,
                                                      const Config& config,
                                                      const ServerOptions& options) {
  const std::optional<Address> address = ParseAddress(listen);
  if (!address) return absl::InvalidArgumentError("cannot listen: " + BadAddress(listen));
  const std::string cannot = "cannot listen on " + address->ToString() + ": ";
  if (auto problem = CheckToken(Trim(options.token))) {
    return absl::InvalidArgumentError(cannot + *problem);
  }
  if (auto problem = proto::CheckGrpcAfterFork()) return absl::UnavailableError(cannot + *problem);
  absl::StatusOr<std::unique_ptr<Listener>> listener = Listener::Bind(*address);
  if (!listener.ok()) {
    return absl::UnavailableError(cannot + std::string{listener.status().message()});
  }
  proto::QuietGrpcLog();
  auto server = std::make_unique<GrpcServer>(config, options, *std::move(listener));
  if (!server->Serve(config.silence_timeout)) {
    return absl::UnavailableError(cannot + "gRPC did not start");
  }
  return server;
}

}  // namespace gradcoord::server
