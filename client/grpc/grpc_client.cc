// All of the client that touches gRPC: the stream's transport, and the status call.

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include <deque>
#include <list>
#include <utility>

#include "../src/transport.h"
#include "gradcoord/client/fetch_status.h"
#include "gradcoord/client/status.h"
#include "gradcoord/core/arguments.h"
#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "gradcoord/core/token.h"
#include "gradcoord/proto/convert.h"
#include "gradcoord/proto/grpc_fork.h"
#include "gradcoord/proto/grpc_log.h"
#include "gradcoord/v1/coordinator.grpc.pb.h"

namespace gradcoord::client {
namespace {

// A channel of its own, so that gRPC's backoff and cached addresses never delay a retry.
std::unique_ptr<v1::Coordinator::Stub> Dial(const Address& address) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_CHANNELZ, 0);
  arguments.SetMaxReceiveMessageSize(limits::kReplyBytes);
  return v1::Coordinator::NewStub(grpc::CreateCustomChannel(
      "dns:///" + address.ToString(), grpc::InsecureChannelCredentials(), arguments));
}

void Present(std::string_view token, grpc::ClientContext& context) {
  if (!token.empty()) context.AddMetadata("authorization", "Bearer " + std::string{token});
}

Error Refused(const Address& address, const grpc::Status& status) {
  return {ErrorKind::kAuth, "the coordinator at " + address.ToString() + " refused this call: " +
                                Printable(status.error_message(), limits::kReasonBytes) +
                                ". Give its token as `token`, or in GRADCOORD_TOKEN."};
}

gpr_timespec After(Time timeout) {
  return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                      gpr_time_from_micros(timeout.count(), GPR_TIMESPAN));
}

// gRPC's messages are long chains of causes that end in the one that matters.
std::string Cause(const grpc::Status& status) {
  const std::string& message = status.error_message();
  if (status.error_code() == grpc::StatusCode::UNIMPLEMENTED) return "it is not a coordinator";
  if (status.error_code() == grpc::StatusCode::DEADLINE_EXCEEDED) return "it did not answer";
  if (message.starts_with("DNS resolution failed")) return "the host is unknown";
  const size_t colon = message.rfind(": ");
  const std::string last = colon == std::string::npos ? message : message.substr(colon + 2);
  return last.empty() ? "it closed the stream" : Printable(last, limits::kReasonBytes);
}

class GrpcTransport final : public Transport {
 public:
  explicit GrpcTransport(const JobOptions& options) : token_(Trim(options.token)) {}

  ~GrpcTransport() override {
    for (Call& call : calls_) call.context.TryCancel();
    queue_.Shutdown();
    while (queue_.Next(&tag_, &ok_)) {
    }
  }

  void Perform(const Session::Action& action, const Route::Target& target) override {
    if (action.kind == Session::Action::Kind::kOpen) {
      address_ = target.address;
      current_ = &calls_.emplace_back();
      current_->stub = Dial(address_);
      Present(token_, current_->context);
      current_->stream = current_->stub->PrepareAsyncAttach(&current_->context, &queue_);
      current_->stream->StartCall(&current_->started);
    } else if (current_ == nullptr) {
      return;
    } else if (action.kind == Session::Action::Kind::kClose) {
      std::exchange(current_, nullptr)->context.TryCancel();
    } else {
      current_->outgoing.push_back(action.message);
      Write(*current_);
    }
  }

  bool Wait(Time timeout) override {
    return queue_.AsyncNext(&tag_, &ok_, After(timeout)) == grpc::CompletionQueue::GOT_EVENT;
  }

  void Dispatch(Session& session, Time now) override {
    const Tag* tag = static_cast<Tag*>(tag_);
    Call& call = *tag->call;
    if (tag == &call.started || tag == &call.written) {
      call.writing = false;
      call.broken = call.broken || !ok_;
      if (tag == &call.started) call.stream->Read(&call.incoming, &call.read);
      Write(call);
    } else if (tag == &call.read && ok_) {
      if (&call == current_) session.OnMessage(std::move(call.incoming), now);
      call.stream->Read(&call.incoming, &call.read);
    } else if (tag == &call.read) {
      call.broken = true;
      call.stream->Finish(&call.status, &call.finished);
    } else {
      call.done = true;
      if (&call == current_) {
        current_ = nullptr;
        Report(call.status, session, now);
      }
    }
    if (call.done && !call.writing) calls_.remove_if([&](const Call& c) { return &c == &call; });
  }

 private:
  struct Call;
  struct Tag {
    Call* call;
  };

  // One stream. It outlives its use by the session, until gRPC has handed back all its tags.
  struct Call {
    std::unique_ptr<v1::Coordinator::Stub> stub;
    grpc::ClientContext context;
    std::unique_ptr<grpc::ClientAsyncReaderWriter<v1::WorkerMessage, v1::CoordinatorMessage>>
        stream;
    Tag started{this}, read{this}, written{this}, finished{this};
    v1::CoordinatorMessage incoming;
    std::deque<std::shared_ptr<const v1::WorkerMessage>> outgoing;
    grpc::Status status;
    bool writing = true;  // Or starting.
    bool broken = false;
    bool done = false;
  };

  void Report(const grpc::Status& status, Session& session, Time now) const {
    if (status.error_code() != grpc::StatusCode::UNAUTHENTICATED) {
      return session.OnStreamClosed(Cause(status), now);
    }
    // As a goodbye, because another try would be refused too.
    v1::CoordinatorMessage message;
    proto::Encode(Refused(address_, status), *message.mutable_goodbye()->mutable_error());
    session.OnMessage(std::move(message), now);
  }

  static void Write(Call& call) {
    if (call.writing || call.broken || call.outgoing.empty()) return;
    call.writing = true;
    call.stream->Write(*call.outgoing.front(), &call.written);
    call.outgoing.pop_front();
  }

  Address address_;
  std::string token_;
  grpc::CompletionQueue queue_;
  std::list<Call> calls_;
  Call* current_ = nullptr;
  void* tag_ = nullptr;
  bool ok_ = false;
};

}  // namespace

std::unique_ptr<Transport> MakeGrpcTransport(const JobOptions& options) {
  proto::QuietGrpcLog();
  return std::make_unique<GrpcTransport>(options);
}

absl::StatusOr<v1::StatusReply> FetchStatus(const std::string& address, const std::string& job,
                                            std::chrono::milliseconds timeout,
                                            std::string_view token) {
  const std::optional<Address> parsed = ParseAddress(address);
  if (!parsed) return ToStatus({ErrorKind::kArgument, BadAddress(address)});
  if (auto problem = job.empty() ? std::nullopt : CheckMember(job, 0, 1)) {
    return ToStatus({ErrorKind::kArgument, *problem});
  }
  if (auto problem = CheckToken(Trim(token))) return ToStatus({ErrorKind::kAuth, *problem});
  if (auto problem = proto::CheckGrpcAfterFork())
    return ToStatus({ErrorKind::kUnavailable, *problem});
  proto::QuietGrpcLog();
  const auto stub = Dial(*parsed);
  grpc::ClientContext context;
  context.set_deadline(After(timeout));
  Present(Trim(token), context);
  v1::StatusRequest request;
  request.set_job(job);
  v1::StatusReply reply;
  const grpc::Status status = stub->GetStatus(&context, request, &reply);
  if (status.ok()) return reply;
  if (status.error_code() == grpc::StatusCode::UNAUTHENTICATED) {
    return ToStatus(Refused(*parsed, status));
  }
  return ToStatus(
      {ErrorKind::kUnavailable, "no coordinator at " + parsed->ToString() + ": " + Cause(status) +
                                    ". Check the address, and that `gradcoord serve` runs there."});
}

}  // namespace gradcoord::client
