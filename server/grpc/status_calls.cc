#include "status_calls.h"

#include <functional>
#include <type_traits>

#include "gradcoord/access/grpc.h"
#include "gradcoord/proto/convert.h"

namespace gradcoord::server {
namespace {

constexpr Time kLongestHold = std::chrono::seconds(3);

}  // namespace

StatusCalls::StatusCalls(const Serving& serving) : serving_(serving) {
  for (auto& slot : status_calls_) Accept(slot);
  for (auto& slot : drain_calls_) Accept(slot);
}

void StatusCalls::Tick() {
  for (const auto& call : status_calls_) Advance(*call);
  for (const auto& call : drain_calls_) Advance(*call);
}

template <typename AnyCall>
void StatusCalls::Accept(std::unique_ptr<AnyCall>& slot) {
  slot = std::make_unique<AnyCall>();
  slot->finished = [this, &slot](bool /*ok*/) { Accept(slot); };
  slot->accepted = [this, &slot](bool ok) { ok ? Admit(*slot) : Accept(slot); };
  grpc::ServerCompletionQueue* queue = &serving_.queue;
  if constexpr (std::is_same_v<AnyCall, StatusCall>) {
    serving_.service.RequestGetStatus(&slot->context, &slot->request, &slot->responder, queue,
                                      queue, &slot->accepted);
  } else {
    serving_.service.RequestDrain(&slot->context, &slot->request, &slot->responder, queue, queue,
                                  &slot->accepted);
  }
}

template <typename AnyCall>
void StatusCalls::Admit(AnyCall& call) const {
  const absl::StatusOr<access::Pass> pass = access::Admit(serving_.gate, call.context);
  const std::string& job = call.request.job();
  const absl::Status status = pass.ok() && !job.empty() ? pass->Check(job) : pass.status();
  if (!status.ok()) {
    call.replying_since = serving_.now;
    serving_.host.OnRefused(call.context.peer(), status, serving_.now);
    return call.responder.FinishWithError(access::ToGrpc(status), &call.finished);
  }
  if (!pass->all_jobs()) call.may_see = std::bind_front(&access::Pass::Allows, *pass);
  call.held_since = serving_.now;
  Begin(call);
  Advance(call);
}

template <typename AnyCall>
void StatusCalls::Advance(AnyCall& call) const {
  if (call.replying_since && serving_.now - *call.replying_since > kLinger)
    call.context.TryCancel();
  if (!call.held_since || !Complete(call)) return;
  call.held_since.reset();
  call.replying_since = serving_.now;
  call.responder.Finish(call.reply, grpc::Status::OK, &call.finished);
}

void StatusCalls::Begin(StatusCall& call) const {
  if (call.request.stacks())
    serving_.host.coordinator().WantStacks(call.request.job(), serving_.now);
}

void StatusCalls::Begin(DrainCall& call) const {
  call.reply = serving_.host.DrainWorkers(call.request, serving_.now);
}

bool StatusCalls::Complete(StatusCall& call) const {
  if (call.request.stacks() && serving_.now - *call.held_since < kLongestHold &&
      serving_.host.coordinator().AwaitsStacks(call.request.job(), serving_.now)) {
    return false;
  }
  call.reply = serving_.host.Status(call.request, serving_.now, call.may_see);
  return true;
}

bool StatusCalls::Complete(DrainCall& call) const {
  if (call.reply.has_error() || call.reply.standby()) return true;
  if (serving_.host.coordinator().IsStored(call.request.job())) return true;
  if (serving_.now - *call.held_since < kLongestHold) return false;
  proto::Encode(Error{ErrorKind::kUnavailable,
                      "the coordinator has made the change but has not stored it yet, so a restart "
                      "could lose it. `gradcoord status` shows who is drained"},
                *call.reply.mutable_error());
  return true;
}

}  // namespace gradcoord::server
