#pragma once

#include <grpcpp/alarm.h>

#include <algorithm>
#include <deque>
#include <list>
#include <map>
#include <optional>
#include <utility>

#include "channel.h"
#include "gradcoord/client/session.h"
#include "gradcoord/proto/convert.h"
#include "gradcoord/proto/grpc_fork.h"
#include "gradcoord/proto/hosts.h"
#include "knock.h"

namespace gradcoord::client {

// Carries a Session's streams over gRPC. Its Connection owns it. One thread at a time may be in
// Wait while another, holding the session's lock, calls the rest.
//
// A stream is opened to each address that the search hands out. The first to connect is the
// session's, and the rest are cancelled before they have said anything.
class Transport {
 public:
  // `secrets` are what the files of `options` held when they were checked.
  Transport(JobOptions options, Secrets secrets)
      : options_(std::move(options)), secrets_(std::move(secrets)) {}

  ~Transport() {
    Abandon();
    if (alarm_set_) alarm_.Cancel();
    queue_.Shutdown();
    while (queue_.Next(&tag_, &ok_)) {
    }
  }

  void Perform(const Session::Action& action, const Route::Target& target) {
    if (action.kind == Session::Action::Kind::kOpen) {
      Abandon();
      Refresh();
      search_.emplace(target, secrets_, resolvers_[target.address.host]);
      Advance();
    } else if (action.kind == Session::Action::Kind::kClose) {
      Abandon();
    } else if (search_ || current_ != nullptr) {
      outgoing_.push_back(action.message);
      Write();
    }
  }

  // Returns whether an event came. If one did, Dispatch it before the next Wait.
  bool Wait(Time timeout) {
    // Starting a read sends a window update, which would hold up the answer that came before it.
    if (Call* call = std::exchange(unread_, nullptr))
      call->stream->Read(&call->incoming, &call->read);
    return queue_.AsyncNext(&tag_, &ok_, After(timeout)) == grpc::CompletionQueue::GOT_EVENT;
  }

  void Dispatch(Session& session, Time now) {
    if (tag_ == &alarm_) {
      alarm_set_ = false;
    } else {
      OnCallEvent(*static_cast<Tag*>(tag_), session, now);
    }
    if (!search_) return;
    Advance();
    if (search_->failed()) OnUnreachable(Trouble{search_->trouble()}, session, now);
  }

  // Where the last stream to connect went.
  const std::string& coordinator_ip() const { return coordinator_ip_; }

 private:
  struct Call;
  struct Tag {
    Call* call;
  };

  // One stream. It outlives its use by the session, until gRPC has handed back all its tags.
  struct Call {
    Address ip;
    std::unique_ptr<v1::Coordinator::Stub> stub;
    grpc::ClientContext context;
    std::unique_ptr<grpc::ClientAsyncReaderWriter<v1::WorkerMessage, v1::CoordinatorMessage>>
        stream;
    Tag started{this}, read{this}, written{this}, finished{this};
    v1::CoordinatorMessage incoming;
    grpc::Status status;
    std::optional<Knock> knock;  // Until it is known whether a host is there.
    bool wanted = true;
    bool writing = true;  // Or starting.
    bool broken = false;
    bool done = false;
  };

  // Reads the files again, and returns whether they changed. Ones caught in mid-rotation are
  // passed over.
  bool Refresh() {
    absl::StatusOr<Secrets> fresh = ReadSecrets(options_);
    if (!fresh.ok() || *fresh == secrets_) return false;
    secrets_ = *std::move(fresh);
    return true;
  }

  // Dials what is due, and sees that Dispatch is called again if no stream's event will do it.
  void Advance() {
    GiveUpOnAbsentHosts();
    while (const std::optional<Address> ip = search_->Next()) {
      Call& call = calls_.emplace_back();
      call.ip = *ip;
      // A name can give a lost coordinator's address for as long as it is cached.
      if (admitted_) call.knock.emplace();
      call.stub = Dial(*search_, *ip, call.context);
      call.stream = call.stub->PrepareAsyncAttach(&call.context, &queue_);
      call.stream->StartCall(&call.started);
    }
    const bool knocks =
        std::ranges::any_of(calls_, [](const Call& c) { return c.knock.has_value(); });
    if ((knocks || search_->busy() || search_->failed()) && !std::exchange(alarm_set_, true)) {
      alarm_.Set(&queue_, After(Search::kPollInterval), &alarm_);
    }
  }

  void GiveUpOnAbsentHosts() {
    for (Call& call : calls_) {
      if (!call.knock) continue;
      const Knock::Finding finding = call.knock->Poll(call.ip);
      if (finding != Knock::Finding::kNone) call.knock.reset();
      if (finding == Knock::Finding::kNoHost && std::exchange(call.wanted, false)) {
        call.context.TryCancel();
        search_->OnFailed(call.ip, "it did not answer", /*examine=*/false);
      }
    }
  }

  // Ends the search, and every stream but `kept`.
  void Keep(Call* kept) {
    for (Call& call : calls_) {
      call.knock.reset();
      if (&call != kept && std::exchange(call.wanted, false)) call.context.TryCancel();
    }
    current_ = kept;
    if (kept != nullptr) coordinator_ip_ = kept->ip.host;
    search_.reset();
  }

  void Abandon() {
    Keep(nullptr);
    outgoing_.clear();
  }

  void OnCallEvent(const Tag& tag, Session& session, Time now) {
    Call& call = *tag.call;
    if (&tag == &call.started || &tag == &call.written) {
      call.writing = false;
      call.broken = call.broken || !ok_;
      if (&tag == &call.started) {
        if (ok_ && call.wanted) Keep(&call);
        call.stream->Read(&call.incoming, &call.read);
      }
      Write();
    } else if (&tag == &call.read && ok_) {
      if (&call == current_) OnMessage(std::move(call.incoming), session, now);
      unread_ = &call;
    } else if (&tag == &call.read) {
      call.broken = true;
      call.stream->Finish(&call.status, &call.finished);
    } else {
      call.done = true;
      if (std::exchange(call.wanted, false)) OnEnded(call, session, now);
    }
    if (call.done && !call.writing) calls_.remove_if([&](const Call& c) { return &c == &call; });
  }

  void OnMessage(v1::CoordinatorMessage message, Session& session, Time now) {
    admitted_ = true;
    if (message.has_goodbye() && message.goodbye().has_error()) {
      const Error error = proto::Decode(message.goodbye().error());
      if (error.kind == ErrorKind::kAuth) return OnRefused(error, session, now);
    }
    session.OnMessage(std::move(message), now);
  }

  void OnEnded(const Call& call, Session& session, Time now) {
    const Address address = session.target().address;
    if (IsRefusal(call.status)) {
      const bool withheld = secrets_.WithholdsToken(call.ip.host);
      return OnRefused(Refused(address, call.status, withheld), session, now);
    }
    if (&call == current_) return Retry(Cause(call.status), session, now);
    const bool examine = MayBeTls(call.status) && (secrets_.tls() || !admitted_);
    search_->OnFailed(call.ip, Cause(call.status), examine);
  }

  void OnRefused(const Error& error, Session& session, Time now) {
    if (Refresh()) return Retry("it refused credentials that have since changed", session, now);
    Abandon();
    session.OnRefused(error.message);
  }

  // Once a worker has been let in, a certificate that it cannot trust is more likely a rotation
  // whose CA has yet to reach it, so it tries again until its timeout.
  void OnUnreachable(const Trouble& trouble, Session& session, Time now) {
    if (admitted_ || trouble.advice.empty()) return Retry(trouble.cause, session, now);
    OnRefused(Refused(session.target().address, trouble), session, now);
  }

  void Retry(const std::string& cause, Session& session, Time now) {
    Abandon();
    session.OnStreamClosed(cause, now);
  }

  void Write() {
    if (current_ == nullptr || current_->writing || current_->broken || outgoing_.empty()) return;
    current_->writing = true;
    if (outgoing_.front()->has_join()) {
      // The session does no I/O, and does not know which address has answered.
      auto described = std::make_shared<v1::WorkerMessage>(*outgoing_.front());
      described->mutable_join()->set_network(
          proto::DescribeHost(coordinator_ip_).SerializeAsString());
      outgoing_.front() = std::move(described);
    }
    current_->stream->Write(*outgoing_.front(), &current_->written);
    outgoing_.pop_front();
  }

  const proto::GrpcUse use_;
  const JobOptions options_;
  Secrets secrets_;                            // The last good ones.
  bool admitted_ = false;                      // Some coordinator has answered.
  std::map<std::string, Resolver> resolvers_;  // By host.
  grpc::CompletionQueue queue_;
  grpc::Alarm alarm_;
  bool alarm_set_ = false;
  std::list<Call> calls_;
  Call* unread_ = nullptr;  // It has had a message, and no read has started since.
  void* tag_ = nullptr;
  bool ok_ = false;

  // The session's stream: searched for, and then current.
  std::string coordinator_ip_;
  std::optional<Search> search_;
  Call* current_ = nullptr;
  std::deque<std::shared_ptr<const v1::WorkerMessage>> outgoing_;
};

}  // namespace gradcoord::client
