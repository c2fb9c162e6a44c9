// gRPC's own health and reflection services need threads of their own, check no token, and put no
// bound on what an unknown caller can hold.

#include <google/protobuf/wrappers.pb.h>
#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/server_builder.h>

#include <algorithm>
#include <list>
#include <optional>
#include <utility>

#include "gradcoord/access/grpc.h"
#include "reflection.h"

namespace gradcoord::access {
namespace {

// Health is open to anyone, so what its callers can hold is bounded.
constexpr size_t kCalls = 128;
constexpr int kWatches = 64;
constexpr size_t kRequestBytes = 4096;
constexpr Time kIdleLimit = std::chrono::seconds(30);

enum class Method { kCheck, kWatch, kReflect };
enum Health { kServing = 1, kNotServing = 2, kUnknownService = 3 };

std::optional<Method> MethodOf(const std::string& path) {
  if (path == "/grpc.health.v1.Health/Check") return Method::kCheck;
  if (path == "/grpc.health.v1.Health/Watch") return Method::kWatch;
  if (path == "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo" ||
      path == "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo") {
    return Method::kReflect;
  }
  return std::nullopt;
}

grpc::ByteBuffer ToBuffer(const google::protobuf::Message& message) {
  const grpc::Slice slice(message.SerializeAsString());
  return {&slice, 1};
}

bool Parse(const grpc::ByteBuffer& buffer, google::protobuf::Message& message) {
  grpc::Slice slice;
  return buffer.Length() <= kRequestBytes && buffer.DumpToSingleSlice(&slice).ok() &&
         message.ParseFromArray(slice.begin(), static_cast<int>(slice.size()));
}

class Services final : public StandardServices {
 public:
  Services(grpc::ServerBuilder& builder, std::shared_ptr<const Gate> gate)
      : gate_(std::move(gate)) {
    builder.RegisterAsyncGenericService(&service_);
  }

  void Start(grpc::ServerCompletionQueue& queue) override {
    queue_ = &queue;
    Accept();
  }

  void OnTick(Time now, bool leading) override {
    now_ = now;
    leading_ = leading;
    for (Call& call : calls_) {
      if (!call.started || call.over) continue;
      if (call.next == nullptr) {
        Tell(call);
      } else if (now - call.waiting_since > kIdleLimit) {
        call.context.TryCancel();
      }
    }
  }

 private:
  struct Call;
  using Step = void (Services::*)(Call&, bool ok);

  // It has at most one operation under way, and between two a Watch has none.
  struct Call {
    grpc::GenericServerContext context;
    grpc::GenericServerAsyncReaderWriter stream{&context};
    Tag stepped, ended;
    Step next = nullptr;  // What follows the operation under way.
    Time waiting_since{};
    bool started = false;
    bool finishing = false;
    bool over = false;  // Finished or cancelled.
    Method method = Method::kCheck;
    grpc::ByteBuffer incoming;
    // On the wire, the messages of the health protocol are these two.
    google::protobuf::BytesValue service;
    google::protobuf::Int32Value told;
  };

  Tag* Then(Call& call, Step step) const {
    call.next = step;
    call.waiting_since = now_;
    return &call.stepped;
  }

  void Accept() {
    const auto call = calls_.emplace(calls_.end());
    const auto settle = [this, call] {
      if (call->over && call->next == nullptr) calls_.erase(call);
    };
    call->stepped = [this, call, settle](bool ok) {
      (this->*std::exchange(call->next, nullptr))(*call, ok);
      settle();
    };
    call->ended = [call, settle](bool /*ok*/) {
      call->over = true;
      settle();
    };
    call->context.AsyncNotifyWhenDone(&call->ended);
    service_.RequestCall(&call->context, &call->stream, queue_, queue_,
                         Then(*call, &Services::OnAccepted));
  }

  void OnAccepted(Call& call, bool ok) {
    if (!ok) return;  // The server is shutting down.
    call.started = true;
    Accept();
    const std::optional<Method> method = MethodOf(call.context.method());
    if (!method) return Finish(call, {grpc::StatusCode::UNIMPLEMENTED, "there is no such method"});
    call.method = *method;
    const auto watches = std::ranges::count(calls_, Method::kWatch, &Call::method);
    if (calls_.size() > kCalls + 1 || (method == Method::kWatch && watches > kWatches)) {
      return Finish(call, {grpc::StatusCode::RESOURCE_EXHAUSTED, "too many such calls are open"});
    }
    if (method == Method::kReflect) {
      const absl::StatusOr<Pass> pass = Admit(*gate_, call.context);
      if (!pass.ok()) return Finish(call, ToGrpc(pass.status()));
    }
    Read(call, true);
  }

  void Read(Call& call, bool ok) {
    if (!ok) return call.context.TryCancel();
    call.stream.Read(&call.incoming, Then(call, &Services::OnRead));
  }

  void OnRead(Call& call, bool ok) {
    const bool reflects = call.method == Method::kReflect;
    if (!ok && reflects) return Finish(call, grpc::Status::OK);
    ReflectionRequest question;
    ok = ok && (reflects ? Parse(call.incoming, question) : Parse(call.incoming, call.service));
    call.incoming.Clear();
    if (!ok) {
      return Finish(call, {grpc::StatusCode::INVALID_ARGUMENT,
                           "the request is missing, malformed or over 4,096 bytes"});
    }
    if (reflects)
      return call.stream.Write(ToBuffer(Reflect(question)), Then(call, &Services::Read));
    Tell(call);
  }

  // Answers a Check, or tells a Watch of a change.
  void Tell(Call& call) {
    if (call.method == Method::kReflect || call.finishing) return;
    const Health health = HealthOf(call.service.value());
    if (health == call.told.value()) return;
    call.told.set_value(health);
    if (call.method == Method::kWatch) {
      return call.stream.Write(ToBuffer(call.told), Then(call, &Services::Rest));
    }
    if (health == kUnknownService) {
      return Finish(call, {grpc::StatusCode::NOT_FOUND, "there is no such service"});
    }
    call.finishing = true;
    call.stream.WriteAndFinish(ToBuffer(call.told), {}, grpc::Status::OK,
                               Then(call, &Services::Rest));
  }

  Health HealthOf(const std::string& service) const {
    if (service == kCoordinatorService) return leading_ ? kServing : kNotServing;
    return service.empty() || service == kHealthService ? kServing : kUnknownService;
  }

  void Finish(Call& call, const grpc::Status& status) {
    call.finishing = true;
    call.stream.Finish(status, Then(call, &Services::Rest));
  }

  void Rest(Call& /*call*/, bool /*ok*/) {}

  const std::shared_ptr<const Gate> gate_;
  grpc::AsyncGenericService service_;
  grpc::ServerCompletionQueue* queue_ = nullptr;
  std::list<Call> calls_;  // The last waits to be accepted.
  Time now_{};
  bool leading_ = false;
};

}  // namespace

std::unique_ptr<StandardServices> StandardServices::Register(grpc::ServerBuilder& builder,
                                                             std::shared_ptr<const Gate> gate) {
  return std::make_unique<Services>(builder, std::move(gate));
}

}  // namespace gradcoord::access
