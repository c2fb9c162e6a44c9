#include "status_calls.h"

#include <functional>

#include "gradcoord/access/grpc.h"

namespace gradcoord::server {

StatusCalls::StatusCalls(const Serving& serving) : serving_(serving) {
  for (std::unique_ptr<Call>& slot : calls_) Accept(slot);
}

void StatusCalls::Tick() {
  for (const std::unique_ptr<Call>& call : calls_) {
    if (call->replying_since && serving_.now - *call->replying_since > kLinger) {
      call->context.TryCancel();
    }
  }
}

void StatusCalls::Accept(std::unique_ptr<Call>& slot) {
  slot = std::make_unique<Call>();
  slot->finished = [this, &slot](bool /*ok*/) { Accept(slot); };
  slot->accepted = [this, &slot](bool ok) { ok ? Answer(*slot) : Accept(slot); };
  serving_.service.RequestGetStatus(&slot->context, &slot->request, &slot->responder,
                                    &serving_.queue, &serving_.queue, &slot->accepted);
}

void StatusCalls::Answer(Call& call) const {
  call.replying_since = serving_.now;
  const absl::StatusOr<access::Pass> pass = access::Admit(serving_.gate, call.context);
  const std::string& job = call.request.job();
  const absl::Status status = pass.ok() && !job.empty() ? pass->Check(job) : pass.status();
  if (!status.ok()) {
    serving_.host.OnRefused(call.context.peer(), status, serving_.now);
    return call.responder.FinishWithError(access::ToGrpc(status), &call.finished);
  }
  JobFilter may_see;
  if (!pass->all_jobs()) may_see = std::bind_front(&access::Pass::Allows, *pass);
  const v1::StatusReply reply = serving_.host.Status(call.request, serving_.now, may_see);
  call.responder.Finish(reply, grpc::Status::OK, &call.finished);
}

}  // namespace gradcoord::server
