#include <google/protobuf/stubs/logging.h>

#include <map>
#include <optional>
#include <utility>

#include "calls.h"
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
                                 .max_jobs = 3,
                                 .max_ranks = 16,
                                 .max_job_bytes = 64000,
                                 .max_bytes = 400000};
// What a job may hold over its budget: a new epoch's first group, and the last answers.
constexpr size_t kOverdraftBytes = 24000;

// Follows the protocol just far enough that its messages are about the present.
struct Actor {
  std::string job;
  int rank;
  int world_size;
  uint64_t incarnation;
  std::optional<StreamId> stream;
  uint64_t epoch = 0;
  std::map<std::string, uint64_t> entered;  // By group.
  std::map<std::string, v1::Declared> layouts;
  std::optional<v1::RoundId> inquiry;
  v1::WorkerMessage last;
  std::optional<double> sum;
};

class Stage {
 public:
  Stage(std::span<const uint8_t> bytes, Reached& reached) : input_(bytes), reached_(reached) {
    for (const auto& [job, size] : {std::pair{"a", 3}, {"b", 2}, {"bystander", 2}}) {
      for (int rank = 0; rank < size; ++rank) {
        actors_.push_back({job, rank, size, actors_.size() + 1});
      }
    }
    for (Actor& actor : actors_) Send(actor, JoinMessage(actor, false));
  }

  void Run() {
    while (!input_.empty()) {
      Act();
      GRADCOORD_CHECK(coordinator_.bytes_held() <= 2 * kConfig.max_job_bytes + 3 * kOverdraftBytes);
    }
    CheckWellFormed(coordinator_.Status({}, now_));
    CheckBystanders();
    for (Actor& actor : actors_) Close(actor);
    coordinator_.OnTick(now_ += kConfig.grace);
    Drain();
    GRADCOORD_CHECK(coordinator_.bytes_held() == 0);
    GRADCOORD_CHECK(coordinator_.Status({}, now_).jobs().empty());
  }

 private:
  std::span<Actor> bystanders() { return std::span(actors_).last(2); }

  // One act, usually by a whole job, whose ranks all read the same choices.
  void Act() {
    std::span<Actor> cast =
        input_.OneIn(3) ? std::span(actors_).subspan(3, 2) : std::span(actors_).first(3);
    if (input_.OneIn(8)) cast = cast.subspan(input_.Below(static_cast<int>(cast.size())), 1);
    const int act = input_.Below(32);
    if (act == 31) return PassTime(cast);
    Actor* garbler = input_.OneIn(8) ? &cast[input_.Below(static_cast<int>(cast.size()))] : nullptr;
    const std::string patch = garbler == nullptr ? "" : input_.Bytes(24);
    const Input start = input_;
    for (Actor& actor : cast) {
      input_ = start;
      std::optional<v1::WorkerMessage> message = Read(act, actor);
      if (message) Send(actor, *message, &actor == garbler ? patch : "");
    }
    for (Actor& actor : cast) {
      if (!actor.inquiry || input_.OneIn(8)) continue;
      v1::WorkerMessage message;
      *message.mutable_shard_sums()->mutable_round() = *actor.inquiry;
      ReadShardSums(input_, CallerOf(actor, actor.inquiry->group()), *message.mutable_shard_sums());
      actor.inquiry.reset();
      Send(actor, message);
    }
  }

  std::optional<v1::WorkerMessage> Read(int act, Actor& actor) {
    v1::WorkerMessage message;
    switch (act) {
      case 30:
        Close(actor);
        if (input_.OneIn(4)) return std::nullopt;
        if (input_.OneIn(4)) actor.incarnation += actors_.size();
        return JoinMessage(actor, !input_.OneIn(4));
      case 29:
        message.mutable_leave();
        return message;
      case 28:
      case 27:
      case 26:
        return JoinMessage(actor, false);
      case 25:
        return actor.last;
      case 24:
      case 23:
        message.mutable_key_request()->set_epoch(actor.epoch);
        message.mutable_key_request()->set_key(std::string(input_.Below(8), 'k'));
        if (input_.OneIn(3)) return message;
        message.mutable_key_request()->set_value(std::string(200 * input_.Below(256), 'v'));
        return message;
      default:
        ReadContribution(actor, *message.mutable_contribution());
        return message;
    }
  }

  void ReadContribution(Actor& actor, v1::Contribution& contribution) {
    const bool strays = input_.Below(64) == actor.rank;  // Which may be a deadlock.
    const std::string picked = input_.Pick({"", "", "g", "g", "g", "h"});
    const std::string group = strays ? "" : picked;
    const bool by_mistake = input_.OneIn(32);
    const bool opens = !group.empty() && actor.entered.contains(group) == by_mistake;
    if (opens) actor.entered[group] = 0;
    NextRound(actor, group, contribution);
    if (!opens) return ReadCall(input_, CallerOf(actor, group), contribution);
    const int left_out = input_.Below(16);
    for (int rank = 0; rank < actor.world_size; ++rank) {
      if (rank != left_out) contribution.mutable_open_group()->add_ranks(rank);
    }
  }

  // Of the cast, a rank may keep silent.
  void PassTime(std::span<Actor> cast) {
    v1::WorkerMessage heartbeat;
    heartbeat.mutable_heartbeat();
    const Actor* silent = input_.OneIn(4) ? cast.data() : nullptr;
    now_ += milliseconds(input_.Pick({50, 500, 1000, 3000, 12000}));
    for (Actor& actor : actors_) {
      if (actor.stream && &actor != silent) Send(actor, heartbeat);
    }
    coordinator_.OnTick(now_);
    Drain();
    CheckWellFormed(coordinator_.Status({}, now_));
  }

  static Caller CallerOf(Actor& actor, const std::string& group) {
    return {actor.rank, actor.world_size, actor.layouts[group]};
  }

  static void NextRound(Actor& actor, const std::string& group, v1::Contribution& contribution) {
    contribution.mutable_round()->set_epoch(actor.epoch);
    contribution.mutable_round()->set_group(group);
    contribution.mutable_round()->set_sequence(++actor.entered[group]);
  }

  v1::WorkerMessage JoinMessage(const Actor& actor, bool resume) const {
    v1::WorkerMessage message;
    v1::Join& join = *message.mutable_join();
    join.set_job(actor.job);
    join.set_rank(actor.rank);
    join.set_world_size(actor.world_size);
    join.set_incarnation(actor.incarnation);
    join.set_attempt(last_stream_);
    join.set_epoch(actor.epoch);
    join.set_resume(resume);
    join.set_host("host");
    return message;
  }

  // `patch` is appended on the wire, where it can set any field or spoil the message.
  void Send(Actor& actor, const v1::WorkerMessage& message, const std::string& patch = "") {
    if (!actor.stream) coordinator_.OnOpen(*(actor.stream = ++last_stream_), now_);
    v1::WorkerMessage sent;
    const google::protobuf::LogSilencer quiet;
    if (!sent.ParseFromString(message.SerializeAsString() + patch)) {
      coordinator_.OnUnparsable(*actor.stream, now_);
    } else if (patch.empty() || sent.join().job() != "bystander") {
      coordinator_.OnMessage(*actor.stream, sent, now_);
      if (sent.has_contribution()) actor.last = std::move(sent);
    }
    Drain();
  }

  void Close(Actor& actor) {
    if (actor.stream) coordinator_.OnClose(*std::exchange(actor.stream, std::nullopt), now_);
    Drain();
  }

  void Drain() {
    const server::Output output = std::exchange(coordinator_.output(), {});
    for (const server::Output::Notice& notice : output.notices) CheckText(notice.text);
    for (const server::Output::Send& send : output.sends) {
      const auto actor = std::find_if(actors_.begin(), actors_.end(),
                                      [&](const Actor& a) { return a.stream == send.stream; });
      GRADCOORD_CHECK(actor != actors_.end());  // Nothing follows a Goodbye or a close.
      CheckWellFormed(*send.message);
      Receive(*actor, *send.message);
    }
  }

  void Receive(Actor& actor, const v1::CoordinatorMessage& message) {
    const v1::Result& result = message.result();
    for (const v1::Error* error : {&result.error(), &message.alarm().error(),
                                   &message.goodbye().error(), &message.key_reply().error()}) {
      if (error->kind() == v1::ERROR_KIND_UNSPECIFIED) continue;
      GRADCOORD_CHECK(actor.job != "bystander");
      CheckText(error->message());
      const auto& ranks = error->ranks();
      GRADCOORD_CHECK(std::is_sorted(ranks.begin(), ranks.end()));
      reached_.insert(ErrorKindName(static_cast<ErrorKind>(error->kind())));
    }
    if (message.has_goodbye()) actor.stream.reset();
    if (message.has_inquiry()) actor.inquiry = message.inquiry().round();
    if (message.has_joined() && message.joined().epoch() != actor.epoch) {
      if (actor.epoch != 0) reached_.insert("later epoch");
      actor.epoch = message.joined().epoch();
      actor.entered.clear();
      actor.layouts.clear();
    }
    if (result.has_declared()) actor.layouts[result.round().group()] = result.declared();
    if (!result.values().values().empty()) actor.sum = result.values().values(0);
    if (result.has_loss()) reached_.insert("loss");
    if (result.has_scope()) reached_.insert("scope");
    if (result.has_step()) {
      GRADCOORD_CHECK(proto::Decode(result.step()).has_value());
      reached_.insert(result.round().group().empty() ? "step" : "step in a group");
    }
  }

  void CheckBystanders() {
    for (Actor& actor : bystanders()) {
      v1::WorkerMessage message;
      NextRound(actor, "", *message.mutable_contribution());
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
  server::Coordinator coordinator_{kConfig};
  std::vector<Actor> actors_;
  Time now_{};
  StreamId last_stream_ = 0;
};

}  // namespace

void FuzzCoordinator(std::span<const uint8_t> bytes, Reached& reached) {
  Stage(bytes, reached).Run();
}

}  // namespace gradcoord::fuzz
