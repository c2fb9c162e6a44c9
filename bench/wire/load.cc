// Many ranks in one process, each on its own connection, that check every answer.
//
//     gradcoord-bench-load gradcoord|bare ADDRESS FIRST_RANK RANKS WORLD_SIZE [mute]
//
// To a coordinator it speaks the workers' protocol, with the progress and work that a trainer
// reports, and with heartbeats unless mute. To the bare server it sends messages of a step's
// length. It answers with seconds: first those from the first connection until all ranks had
// joined, and then those of each command:
//   declare N  Declares N shards on every rank, to a coordinator. Encoding them is not timed.
//   rounds N   One round to line the ranks up, then N that are timed.
// Heartbeats pause between commands.

#include <cstring>
#include <deque>
#include <iostream>
#include <optional>
#include <utility>

#include "crowd.h"
#include "gradcoord/core/sketch.h"
#include "gradcoord/proto/convert.h"
#include "gradcoord/proto/grpc_locks.h"
#include "gradcoord/v1/stream.pb.h"
#include "work.h"

namespace gradcoord::bench {
namespace {

struct Ranks {
  std::string address;
  int first = 0;
  int count = 0;
  int world_size = 0;
  bool mute = false;
};

// Sends each rank's request. While that opens their streams, which takes seconds for thousands, it
// serves those that are open, as their own processes would.
template <typename Request, typename Serve>
void SendAll(Crowd& crowd, int ranks, bool is_first, const Request& request, const Serve& serve) {
  constexpr int kOpenedAtOnce = 256;
  for (int i = 0; i < ranks; ++i) {
    crowd.Send(i, request(i));
    while (is_first && i % kOpenedAtOnce == kOpenedAtOnce - 1 && serve()) {
    }
  }
}

// What a worker sends for the gradients and the loss of work.h.
v1::Step StepOf(int rank, int world_size, int partitions, int64_t round,
                const v1::Declared& declared) {
  v1::Step step;
  step.set_mode(v1::STEP_MODE_FINISH);
  step.set_layout(declared.layout());
  step.set_number(round);
  step.mutable_work()->set_role(partitions);
  for (int phase = 0; phase < v1::Phase_ARRAYSIZE; ++phase) {
    const bool works = phase >= v1::PHASE_OTHER && phase <= v1::PHASE_OPTIMIZER;
    step.mutable_work()->add_phase_us(works ? 100'000 + (rank + round) % 1000 : 0);
  }
  step.set_maximum(GradientOf(round));
  proto::Encode(StepSettings{}, *step.mutable_settings());
  LossTotals loss;
  loss.Add(LossOf(rank, round), 1, 1);
  proto::Encode(loss, *step.mutable_loss());

  ExactSum square;
  square.AddSquare(GradientOf(round));
  GradientTotals totals;
  for (int i = 0; i < partitions; ++i) totals.SquaresFor(i % 2 == 0 ? 1 : world_size).Add(square);
  for (const CopiedSum& term : totals.squares) {
    v1::Step::Squares& squares = *step.add_squares();
    squares.set_replicas(term.copies);
    proto::Encode(term.sum, *squares.mutable_sum());
  }
  uint64_t weights = 0;
  for (const uint64_t weight : declared.sketch_weights()) weights = sketch::Add(weights, weight);
  step.set_sketch(sketch::Multiply(weights, sketch::Residue(square)));
  return step;
}

class BareLoad {
 public:
  explicit BareLoad(const Ranks& ranks) : ranks_(ranks), crowd_(ranks.address, ranks.count) {
    v1::WorkerMessage like;
    like.mutable_contribution()->mutable_round()->set_epoch(1);
    like.mutable_contribution()->mutable_round()->set_sequence(1);
    *like.mutable_contribution()->mutable_step() = StepOf(1, 2, 2, 1, {});
    request_ = like.SerializeAsString();
    Round();
  }

  static double Declare(int /*partitions*/) { Fail("the bare server has no layouts"); }

  void Round() {
    ++round_;
    const auto request = [this](int i) -> const std::string& {
      const double loss = LossOf(ranks_.first + i, round_);
      std::memcpy(request_.data(), &loss, sizeof loss);
      return request_;
    };
    int waiting = ranks_.count;
    const Crowd::OnMessage check = [&](int, const std::string& bytes) {
      double sum = 0;
      if (bytes.size() != request_.size()) Fail("a reply has the wrong length");
      std::memcpy(&sum, bytes.data(), sizeof sum);
      CheckLossSum(ranks_.world_size, round_, sum);
      --waiting;
    };
    SendAll(crowd_, ranks_.count, round_ == 1, request,
            [&] { return crowd_.Poll(check, Clock::now()); });
    while (waiting > 0) crowd_.Poll(check);
  }

 private:
  const Ranks ranks_;
  Crowd crowd_;
  std::string request_;
  int64_t round_ = 0;
};

class CoordinatedLoad {
 public:
  explicit CoordinatedLoad(const Ranks& ranks)
      : ranks_(ranks), crowd_(ranks.address, ranks.count), members_(ranks.count) {
    for (int i = 0; i < ranks_.count; ++i) {
      v1::WorkerMessage message;
      v1::Join& join = *message.mutable_join();
      const int rank = ranks_.first + i;
      join.set_job("load");
      join.set_rank(rank);
      join.set_world_size(ranks_.world_size);
      join.set_incarnation(rank + 1);
      join.set_attempt(1);
      join.set_host("node-" + std::to_string(rank / 8));
      join.set_machine(join.host());
      join.set_pid(rank + 1);
      members_[i].request = message.SerializeAsString();
    }
    Exchange([this](int i, const v1::CoordinatorMessage& reply) {
      if (!reply.has_joined() || reply.joined().rank() != ranks_.first + i) Unexpected(i, reply);
      epoch_ = reply.joined().epoch();
    });
  }

  double Declare(int partitions) {
    partitions_ = partitions;
    Prepare([this](int i, v1::Contribution& contribution) {
      v1::Declare& declare = *contribution.mutable_declare();
      for (const Shard& shard : ShardsOf(ranks_.first + i, ranks_.world_size, partitions_)) {
        proto::Encode(shard, *declare.add_shards());
      }
      SendHeartbeats();
    });
    const Clock::time_point start = Clock::now();
    Exchange([this](int i, const v1::CoordinatorMessage& reply) {
      if (!reply.result().has_declared()) Unexpected(i, reply);
      members_[i].declared = reply.result().declared();
    });
    return SecondsSince(start);
  }

  void Round() {
    Prepare([this](int i, v1::Contribution& contribution) {
      *contribution.mutable_step() =
          StepOf(ranks_.first + i, ranks_.world_size, partitions_, round_, members_[i].declared);
    });
    Exchange([this](int i, const v1::CoordinatorMessage& reply) {
      if (!reply.result().has_step()) Unexpected(i, reply);
      CheckLossSum(ranks_.world_size, round_, reply.result().step().loss_sum());
      CheckNorm(ranks_.world_size, partitions_, round_, reply.result().step().norm());
    });
  }

 private:
  struct Member {
    std::string request;
    v1::Declared declared;
    bool beating = false;  // It is in `due_`.
    std::optional<Clock::time_point> last_heartbeat;
  };

  [[noreturn]] void Unexpected(int i, const v1::CoordinatorMessage& reply) const {
    Fail("rank " + std::to_string(ranks_.first + i) + " was sent " + reply.ShortDebugString());
  }

  // All are encoded before any is sent, so that they arrive as densely as the bare server's do.
  template <typename Fill>
  void Prepare(const Fill& fill) {
    ++round_;
    for (int i = 0; i < ranks_.count; ++i) {
      v1::WorkerMessage message;
      v1::Contribution& contribution = *message.mutable_contribution();
      contribution.mutable_round()->set_epoch(epoch_);
      contribution.mutable_round()->set_sequence(round_);
      fill(i, contribution);
      members_[i].request = message.SerializeAsString();
    }
  }

  // Sends every rank's request, and waits until each has had a reply other than a Pulse.
  template <typename Check>
  void Exchange(const Check& check) {
    int waiting = ranks_.count;
    const Crowd::OnMessage handle = [&](int i, const std::string& bytes) {
      v1::CoordinatorMessage reply;
      if (!reply.ParseFromString(bytes)) Fail("a reply could not be parsed");
      if (reply.has_pulse()) return OnPulse(i, reply.pulse());
      check(i, reply);
      --waiting;
    };
    const auto request = [this](int i) -> const std::string& { return members_[i].request; };
    SendAll(crowd_, ranks_.count, round_ == 0, request, [&] {
      SendHeartbeats();
      return crowd_.Poll(handle, Clock::now());
    });
    while (waiting > 0) {  // NOLINT(bugprone-infinite-loop): `handle` counts down.
      SendHeartbeats();
      crowd_.Poll(handle, due_.empty() ? Clock::time_point::max() : due_.front().first);
    }
  }

  void OnPulse(int i, const v1::Pulse& pulse) {
    if (ranks_.mute) return;
    if (std::exchange(members_[i].beating, true)) return;
    const std::chrono::microseconds interval(pulse.heartbeat_interval_us());
    due_.emplace_back(members_[i].last_heartbeat.value_or(Clock::now()) + interval, i);
  }

  // A rank's next waits for the answer to its last. Otherwise, on a busy machine, this one thread
  // would do nothing else.
  void SendHeartbeats() {
    for (const auto now = Clock::now(); !due_.empty() && due_.front().first < now;) {
      const int i = due_.front().second;
      due_.pop_front();
      members_[i].beating = false;
      members_[i].last_heartbeat = now;
      v1::WorkerMessage message;
      v1::Progress& progress = *message.mutable_heartbeat()->mutable_progress();
      progress.set_epoch(epoch_);
      progress.set_step(round_);
      progress.set_phase(v1::PHASE_BACKWARD);
      progress.set_phase_us(100'000);
      progress.set_moves(++moves_);
      progress.set_collectives(100 * round_);
      crowd_.Send(i, message.SerializeAsString());
    }
  }

  const Ranks ranks_;
  Crowd crowd_;
  std::vector<Member> members_;
  std::deque<std::pair<Clock::time_point, int>> due_;  // Heartbeats, the soonest first.
  uint64_t epoch_ = 0;
  uint64_t moves_ = 0;
  int64_t round_ = 0;
  int partitions_ = 0;
};

template <typename Load>
void Obey(const Ranks& ranks) {
  Clock::time_point start = Clock::now();
  Load load(ranks);
  Answer(SecondsSince(start));
  std::string command;
  for (int count = 0; std::cin >> command >> count;) {
    if (command == "declare") {
      Answer(load.Declare(count));
    } else if (command == "rounds") {
      load.Round();
      start = Clock::now();
      for (int i = 0; i < count; ++i) load.Round();
      Answer(SecondsSince(start));
    } else {
      Fail("there is no command " + command);
    }
  }
}

void Run(int argc, char** argv) {
  const bool mute = argc == 7 && std::string{argv[6]} == "mute";
  const std::string kind = argc == 6 || mute ? argv[1] : "";
  if (kind != "gradcoord" && kind != "bare") {
    Fail("usage: gradcoord-bench-load gradcoord|bare ADDRESS FIRST_RANK RANKS WORLD_SIZE [mute]");
  }
  proto::SkipLockOrderChecks();
  const Ranks ranks = {argv[2], ParseCount(argv[3]), ParseCount(argv[4]), ParseCount(argv[5]),
                       mute};
  kind == "bare" ? Obey<BareLoad>(ranks) : Obey<CoordinatedLoad>(ranks);
}

}  // namespace
}  // namespace gradcoord::bench

int main(int argc, char** argv) { gradcoord::bench::Run(argc, argv); }
