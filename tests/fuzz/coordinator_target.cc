#include <google/protobuf/stubs/logging.h>

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <utility>

#include "actor.h"
#include "gradcoord/core/check.h"
#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "gradcoord/proto/convert.h"
#include "gradcoord/server/coordinator.h"
#include "targets.h"

namespace gradcoord::fuzz {
namespace {

using server::StreamId;
using std::chrono::milliseconds;

constexpr server::Config kConfig{.stall_warning = milliseconds(2000),
                                 .stall_timeout = milliseconds(12000),
                                 .max_jobs = 4,
                                 .max_ranks = 20,
                                 .max_job_bytes = 64000,
                                 .max_bytes = 500000,
                                 .abandon_timeout = milliseconds(30000),
                                 .busy_timeout = milliseconds(24000),
                                 .keep_ended = 2};
// What a job may hold over its budget: a new epoch's first group, and the last answers.
constexpr size_t kOverdraftBytes = 24000;

constexpr char kBystander[] = "bystander";

class Stage {
 public:
  Stage(std::span<const uint8_t> bytes, Reached& reached)
      : input_(bytes), reached_(reached), stored_(!input_.OneIn(4)) {
    for (const auto& [job, size] : {std::pair{"a", 3}, {"b", 2}, {"pool", 4}, {kBystander, 2}}) {
      for (int rank = 0; rank < size; ++rank) {
        actors_.push_back({job, rank, size, actors_.size() + 1, size == 4});
      }
    }
    Start();
    for (Actor& actor : actors_) Send(actor, actor.Join(false));
    AnswerWrites(false);
  }

  void Run() {
    while (!input_.empty()) {
      Act();
      GRADCOORD_CHECK(coordinator_->bytes_held() <=
                      3 * kConfig.max_job_bytes + 4 * kOverdraftBytes);
    }
    CheckStatus();
    CheckBystanders();
    SetLease(true);
    for (Actor& actor : actors_) Close(actor);
    for (int turn = 0; turn < 4; ++turn) {  // The last outlasts the post-mortems.
      coordinator_->OnTick(now_ += turn < 3 ? kConfig.abandon_timeout : std::chrono::days(7));
      Drain();
      AnswerWrites(false);
    }
    GRADCOORD_CHECK(coordinator_->bytes_held() == 0);
    GRADCOORD_CHECK(coordinator_->Status({}, now_).jobs().empty());
    GRADCOORD_CHECK(records_.empty() && started_.empty());
  }

 private:
  std::span<Actor> bystanders() { return std::span(actors_).last(2); }

  void Start() {
    v1::Leadership leadership;
    leadership.set_store(1);
    leadership.set_term(++term_);
    coordinator_ = stored_ ? std::make_unique<server::Coordinator>(kConfig, leadership)
                           : std::make_unique<server::Coordinator>(kConfig);
    has_lease_ = true;
    started_.clear();
    writes_.clear();
  }

  // One act, usually by a whole job, whose ranks all read the same choices.
  void Act() {
    const auto [first, count] = input_.Pick({std::pair{0, 3}, {0, 3}, {3, 2}, {5, 3}, {5, 4}});
    std::span<Actor> cast = std::span(actors_).subspan(first, count);
    if (input_.OneIn(8)) cast = cast.subspan(input_.Below(count), 1);
    const int act = input_.Below(stored_ ? 41 : 38) - 6;
    if (act == -1) {
      Operate(cast[0]);
    } else if (act == 31 || act == -2 || act == -3) {
      PassTime(cast);
    } else if (act == 32) {
      SetLease(input_.OneIn(2));
    } else if (act > 32) {
      TakeOver();
    } else {
      Speak(act, cast);
    }
    for (Actor& actor : std::span(actors_).first(actors_.size() - 2)) {
      if (actor.inquiry && !input_.OneIn(8)) Send(actor, actor.ReadShardSums(input_));
      if (actor.recalled && !input_.OneIn(16)) Send(actor, actor.ReadReplay(input_));
      if (!actor.receipt || input_.OneIn(8)) continue;
      v1::WorkerMessage echo;
      echo.mutable_receipt()->set_id(*std::exchange(actor.receipt, std::nullopt));
      Send(actor, echo);
    }
    if (!writes_.empty() && !input_.OneIn(8)) AnswerWrites(input_.OneIn(8));
  }

  void Speak(int act, std::span<Actor> cast) {
    Actor* garbler = input_.OneIn(8) ? &cast[input_.Below(static_cast<int>(cast.size()))] : nullptr;
    const std::string patch = garbler == nullptr ? "" : input_.Bytes(24);
    const Input start = input_;
    for (Actor& actor : cast) {
      input_ = start;
      std::optional<v1::WorkerMessage> message = Read(act, actor);
      if (message) Send(actor, *message, &actor == garbler ? patch : "");
    }
  }

  std::optional<v1::WorkerMessage> Read(int act, Actor& actor) {
    v1::WorkerMessage message;
    switch (act) {
      case -4:
      case -5:
      case -6:
        ReadHeartbeat(input_, {actor.rank, actor.world_size, actor.layouts[""]},
                      *message.mutable_heartbeat());
        message.mutable_heartbeat()->mutable_progress()->set_epoch(actor.epoch);
        return actor.heartbeat = message;
      case 30:
        Close(actor);
        if (input_.OneIn(4)) return std::nullopt;
        if (input_.OneIn(4)) actor.incarnation += actors_.size();
        return actor.Join(!input_.OneIn(4));
      case 29:
        message.mutable_leave()->set_unfinished(input_.OneIn(3));
        if (input_.OneIn(2)) ReadFailure(input_, *message.mutable_leave()->mutable_failure());
        return message;
      case 28:
      case 27:
        return actor.Join(false, input_.Below(4) == actor.rank ? 1 : 2);
      case 26:
        return actor.Join(false);
      case 25:
        return actor.last ? *actor.last : message;
      case 24:
      case 23:
        message.mutable_key_request()->set_epoch(actor.epoch);
        message.mutable_key_request()->set_key(std::string(input_.Below(8), 'k'));
        if (input_.OneIn(3)) return message;
        message.mutable_key_request()->set_value(std::string(200 * input_.Below(256), 'v'));
        return message;
      case 22:  // Unasked for.
        if (input_.OneIn(2)) return actor.ReadReplay(input_);
        message.mutable_receipt()->set_id(input_.Below(3));
        return message;
      default:
        actor.ReadContribution(input_, *message.mutable_contribution());
        return message;
    }
  }

  // What an operator may ask for.
  void Operate(const Actor& actor) {
    v1::DrainRequest request;
    request.set_job(actor.job);
    if (!input_.OneIn(8)) request.set_rank(input_.Below(5) - 1);
    if (input_.OneIn(4)) request.set_host(input_.Pick({"host", "", "\n"}));
    request.set_undo(input_.OneIn(3));
    request.set_id(input_.Below(3));
    const v1::DrainReply reply = coordinator_->Drain(request, now_);
    CheckWellFormed(reply);
    reply.has_error() ? CheckText(reply.error().message()) : void(reached_.insert("drain"));
    coordinator_->WantStacks(actor.job, now_);
    Drain();
    v1::StatusRequest stacks;
    stacks.set_job(actor.job);
    stacks.set_stacks(true);
    CheckStatus(stacks);
  }

  void CheckStatus(const v1::StatusRequest& request = {}) {
    const v1::StatusReply status = coordinator_->Status(request, now_);
    CheckWellFormed(status);
    if (!status.ended().empty()) reached_.insert("post-mortem");
    for (const v1::JobStatus& job : status.jobs()) {
      if (job.has_hold_up()) CheckText(job.hold_up().message());
      if (job.hold_up().is_hang()) reached_.insert("hang");
      if (!job.stacks().empty()) reached_.insert("stack");
      if (!job.history().nonfinite().empty()) reached_.insert("origin");
      for (const v1::MemberStatus& member : job.members()) {
        if (!member.work_us().empty()) reached_.insert("timed step");
      }
    }
  }

  void SetLease(bool held) {
    coordinator_->SetLease(has_lease_ = held, now_);
    Drain();
  }

  // A write that fails may have happened.
  void AnswerWrites(bool fail) {
    while (!writes_.empty()) {
      const auto write = writes_.extract(writes_.begin());
      if (fail) reached_.insert("failed write");
      if (!fail || input_.OneIn(2)) {
        records_.erase(write.key());
        if (write.mapped()) records_[write.key()] = *write.mapped();
      }
      coordinator_->OnStored(
          write.key(),
          fail ? std::optional(Error{ErrorKind::kUnavailable, "it is\nfull"}) : std::nullopt, now_);
      Drain();
    }
  }

  void TakeOver() {
    Start();
    const google::protobuf::LogSilencer quiet;
    for (auto& [job, record] : std::exchange(records_, {})) {
      if (job != kBystander) Spoil(input_, record);
      if (job != kBystander && record.job() == kBystander) continue;
      if (coordinator_->Restore(record, now_)) {
        reached_.insert("refused record");
      } else {
        records_[record.job()] = record;
      }
    }
    for (Actor& actor : actors_) actor.stream.reset();
    Input honest({});
    for (Actor& actor : bystanders()) {
      Send(actor, actor.Join(true));
      Send(actor, actor.ReadReplay(honest));
    }
    for (Actor& actor : actors_) {
      if (!actor.stream && !input_.OneIn(16)) Send(actor, actor.Join(actor.epoch != 0));
    }
  }

  // Of the cast, a rank may keep silent.
  void PassTime(std::span<Actor> cast) {
    const Actor* silent = input_.OneIn(4) ? cast.data() : nullptr;
    now_ += milliseconds(input_.Pick({50, 500, 1000, 3000, 12000}));
    for (Actor& actor : actors_) {
      actor.heartbeat.mutable_heartbeat();
      if (actor.stream && &actor != silent) Send(actor, actor.heartbeat);
    }
    coordinator_->OnTick(now_);
    Drain();
    for (Actor& actor : actors_) {  // Without its lease it sends them to look for another leader.
      if (!has_lease_ && !actor.stream && actor.epoch != 0) Send(actor, actor.Join(true));
    }
    CheckStatus();
  }

  // `patch` is appended on the wire, where it can set any field or spoil the message.
  void Send(Actor& actor, const v1::WorkerMessage& message, const std::string& patch = "") {
    if (!actor.stream) coordinator_->OnOpen(*(actor.stream = ++last_stream_), now_);
    v1::WorkerMessage sent;
    const google::protobuf::LogSilencer quiet;
    if (!sent.ParseFromString(message.SerializeAsString() + patch)) {
      coordinator_->Dismiss(*actor.stream, {ErrorKind::kArgument, "it cannot be parsed"}, now_);
    } else if (patch.empty() || sent.join().job() != kBystander) {
      coordinator_->OnMessage(*actor.stream, sent, now_);
      if (sent.has_contribution() || sent.has_key_request()) {
        actor.last = std::make_shared<v1::WorkerMessage>(std::move(sent));
      }
    }
    Drain();
  }

  void Close(Actor& actor) {
    if (actor.stream) coordinator_->OnClose(*std::exchange(actor.stream, std::nullopt), now_);
    Drain();
  }

  void Drain() {
    const server::Output output = std::exchange(coordinator_->output(), {});
    for (const server::Output::Notice& notice : output.notices) CheckText(notice.text);
    for (const server::Output::Write& write : output.writes) {
      GRADCOORD_CHECK(stored_ && has_lease_ && writes_.emplace(write.job, write.record).second);
      if (write.record) CheckWellFormed(*write.record);
    }
    for (const server::Event& event : output.events) CheckOrder(event);
    for (const server::Output::Send& send : output.sends) {
      const auto actor = std::find_if(actors_.begin(), actors_.end(),
                                      [&](const Actor& a) { return a.stream == send.stream; });
      GRADCOORD_CHECK(actor != actors_.end());  // Nothing follows a Goodbye or a close.
      CheckWellFormed(*send.message);
      Receive(*actor, *send.message);
    }
  }

  void CheckOrder(const server::Event& event) {
    using Kind = server::Event::Kind;
    if (event.kind == Kind::kJobStarted) {
      GRADCOORD_CHECK(started_.insert(event.job).second);
    } else if (event.kind != Kind::kRefusal) {
      GRADCOORD_CHECK(started_.contains(event.job));
    }
    if (event.kind == Kind::kJobEnded) started_.erase(event.job);
  }

  void Receive(Actor& actor, const v1::CoordinatorMessage& message) {
    const v1::Result& result = message.result();
    for (const v1::Error* error : {&result.error(), &message.alarm().error(),
                                   &message.goodbye().error(), &message.key_reply().error()}) {
      if (error->kind() == v1::ERROR_KIND_UNSPECIFIED) continue;
      GRADCOORD_CHECK(actor.job != kBystander ||
                      (!has_lease_ && error->kind() == v1::ERROR_KIND_UNAVAILABLE));
      CheckText(error->message());
      const auto& ranks = error->ranks();
      GRADCOORD_CHECK(std::is_sorted(ranks.begin(), ranks.end()));
      reached_.insert(ErrorKindName(static_cast<ErrorKind>(error->kind())));
    }
    if (actor.epoch != 0 && message.joined().epoch() > actor.epoch) reached_.insert("later epoch");
    if (!message.joined().holders().empty()) reached_.insert("holders");
    if (message.has_receipt()) reached_.insert("receipt");
    if (result.ending()) reached_.insert("ending");
    if (term_ > 1 && result.has_step()) reached_.insert("result after a takeover");
    actor.Receive(message);
    if (result.has_loss()) reached_.insert("loss");
    if (result.has_scope()) reached_.insert("scope");
    if (result.weights().terms_size() > 1) reached_.insert("weights");
    if (result.has_matches()) reached_.insert("matches");
    if (!result.step().terms().empty()) reached_.insert("terms");
    if (!result.step().limits().empty()) reached_.insert("limits");
    if (result.step().has_spikes()) {
      GRADCOORD_CHECK(term_ > 1 || !CheckHistory(proto::Decode(result.step().spikes())));
      reached_.insert("spikes");
    }
    if (result.has_step()) {
      // After a takeover it may be what a member made up.
      GRADCOORD_CHECK(term_ > 1 || proto::Decode(result.step()).has_value());
      reached_.insert(result.round().group().empty() ? "step" : "step in a group");
    }
  }

  void CheckBystanders() {
    for (Actor& actor : bystanders()) {
      v1::WorkerMessage message;
      actor.NextRound("", *message.mutable_contribution());
      message.mutable_contribution()->mutable_all_reduce()->set_reduction(v1::REDUCTION_SUM);
      message.mutable_contribution()->mutable_all_reduce()->add_values(1 + actor.rank);
      Send(actor, message);
    }
    for (const Actor& actor : bystanders()) GRADCOORD_CHECK(actor.sum == 3);
  }

  static void CheckText(const std::string& text) {
    GRADCOORD_CHECK(!text.empty() && Printable(text, limits::kErrorBytes) == text);
  }

  // Parsing refuses a string that is not UTF-8.
  template <typename Message>
  static void CheckWellFormed(const Message& message) {
    GRADCOORD_CHECK(Message().ParseFromString(message.SerializeAsString()));
  }

  Input input_;
  Reached& reached_;
  bool stored_;
  uint64_t term_ = 0;
  bool has_lease_ = true;
  std::unique_ptr<server::Coordinator> coordinator_;
  std::map<std::string, v1::JobRecord> records_;
  std::map<std::string, std::optional<v1::JobRecord>> writes_;  // Not yet answered.
  std::set<std::string> started_;                               // By the events.
  std::vector<Actor> actors_;
  Time now_{};
  StreamId last_stream_ = 0;
};

}  // namespace

void FuzzCoordinator(std::span<const uint8_t> bytes, Reached& reached) {
  Stage(bytes, reached).Run();
}

}  // namespace gradcoord::fuzz
