#include "launcher.h"

#include <algorithm>
#include <map>
#include <utility>

#include "calls.h"

namespace gradcoord::sim {

using std::chrono::seconds;

// A training thread: it runs the program, and starts it again after each rejoin.
class Launcher::Worker final : public Process {
 public:
  Worker(Launcher& launcher, int rank, int world_size)
      : Process(launcher.model_, rank, world_size, launcher.network_, launcher.schedule_),
        launcher_(launcher),
        plan_(launcher.model_.plan()) {
    After({}, [this] { Join(); });
  }

  bool waiting() const { return waiting_; }

  Time calm_at{};  // When it will have got over its last small fault.

 private:
  void Join() {
    model().OnRejoin(formation_, rank());
    joining_ = waiting_ = true;
    session().Join(now());
    launcher_.Disturb(*this);
  }

  void Leave() {
    session().Leave(now());
    launcher_.Disturb(*this);
  }

  void OnJoined(const client::Answer& answer) {
    const bool intruder = this == launcher_.intruder_;
    if (answer.error) {
      model().CheckJoinError(rank(), *answer.error, intruder);
      if (intruder) schedule().Count("outcome: intruder refused");
      if (!intruder && answer.error->kind == ErrorKind::kJoin) launcher_.Launch(rank(), seconds(2));
      return After({}, [this] { Leave(); });
    }
    if (intruder) return model().Violate(rank(), "lost its rank to an intruder");
    if (formation_ != 0) schedule().Count("outcome: rejoined");
    formation_ = heard_formation();
    failures_.clear();
    failed_ = false;
    calls_.clear();
    for (int index = static_cast<int>(plan_.program.size()) - 1; index >= 0; --index) {
      if (plan_.Includes(index, rank())) calls_.push_back(index);
    }
    if (MistakeAt(plan_.site) == Trouble::kWrongGroupOrder) {
      const auto site = std::find(calls_.begin(), calls_.end(), plan_.site);
      std::iter_swap(site, site - 1);
    }
    Continue();
  }

  void OnAnswer(const client::Answer& answer) override {
    if (!std::exchange(waiting_, false)) return model().Violate(rank(), "was answered twice");
    if (std::exchange(joining_, false)) return OnJoined(answer);
    const int index = calls_.back();
    calls_.pop_back();
    model().CheckAnswer(formation_, index, rank(), answer, in_result());
    if (answer.result.has_declared()) {
      layouts_[plan_.program[index].group] = answer.result.declared();
    }
    if (!answer.error || answer.error->kind <= ErrorKind::kReplica) return Continue();

    if (failures_.empty()) model().Violate(rank(), "had no callback for: " + answer.error->message);
    failed_ = true;
    // Some go on calling, as a loop that swallows errors would.
    if (schedule().OneIn(4)) return Continue();
    After(schedule().Millis(0, 300), [this] { Join(); });
  }

  void OnFailure(const Error& error) override {
    schedule().Count("outcome: failure callback");
    model().CheckError(formation_, rank(), error);
    if (std::find(failures_.begin(), failures_.end(), error) != failures_.end()) {
      model().Violate(rank(), "had a second callback for: " + error.message);
    }
    failures_.push_back(error);
    // The callback aborts the tensor engine, which frees the thread.
    if (std::exchange(stuck_, false)) After(schedule().Millis(0, 2000), [this] { Call(); });
  }

  Trouble MistakeAt(int index) const {
    const bool now = formation_ == 1 && rank() == plan_.culprit && index == plan_.site;
    return now ? plan_.trouble : Trouble::kNone;
  }

  void Continue() {
    Time work = schedule().Millis(0, schedule().OneIn(10) ? 400 : 5);
    if (schedule().OneIn(60)) work = schedule().Millis(1000, 2000);
    if (schedule().OneIn(1500) && launcher_.slow_calls_left_-- > 0) work = seconds(16);
    After(work, [this] {
      // The last call is a barrier, which would let the others finish without this rank.
      if (failed_ && calls_.size() <= 1) return Join();
      if (calls_.empty()) return Finish();
      const Trouble mistake = MistakeAt(calls_.back());
      stuck_ = mistake == Trouble::kStuckThread;
      if (mistake == Trouble::kEarlyLeave) {
        launcher_.Launch(rank(), schedule().Millis(1100, 3000));
        return Leave();
      }
      if (!stuck_) Call();
    });
  }

  void Finish() {
    model().OnFinish(rank());
    // Once ranks come free, it would be an ordinary worker.
    if (launcher_.intruder_ != nullptr) launcher_.intruder_->Kill(true);
    Leave();
  }

  void Call() {
    const int index = calls_.back();
    const Trouble mistake = MistakeAt(index);
    const auto& [op, group] = plan_.program[index];
    model().OnCall(formation_, index);
    waiting_ = true;
    if (op == Op::kSetKey) {
      session().SetKey(std::to_string(rank()), std::to_string(Input(plan_, formation_, 0, rank())),
                       now());
    } else if (op == Op::kGetKey) {
      session().GetKey(std::to_string((rank() + 1) % plan_.world_size), kTimeout, now());
    } else {
      RoundCall call = MakeCall(plan_, formation_, index, rank(), mistake, layouts_[group]);
      session().Contribute(std::move(call.contribution), std::move(call.shard_sums), now());
    }
    if (mistake == Trouble::kSecondClaim || mistake == Trouble::kWrongWorldSize) {
      launcher_.LaunchIntruder();
    }
    if (mistake >= Trouble::kKill && mistake != Trouble::kChaos) {
      calm_at = Time::max();
      After({}, [this, mistake] { launcher_.Harm(*this, mistake); });
    }
    launcher_.Disturb(*this);
  }

  Launcher& launcher_;
  const Plan& plan_;
  int formation_ = 0;
  std::vector<int> calls_;  // Those left in this epoch, the next one last.
  std::map<int, v1::Declared> layouts_;
  std::vector<Error> failures_;  // This epoch's callbacks.
  bool joining_ = false;
  bool waiting_ = false;
  bool stuck_ = false;
  bool failed_ = false;
};

Launcher::Launcher(Plan plan, Network& network, Schedule& schedule)
    : model_(std::move(plan), schedule), network_(network), schedule_(schedule) {
  schedule_.Count(kTroubleNames[static_cast<int>(model_.plan().trouble)]);
  schedule_.Trace([&] { return model_.plan().ToString(); });
  for (int rank = 0; rank < model_.plan().world_size; ++rank) {
    Launch(rank, schedule_.Millis(0, 300));
  }
  if (model_.plan().trouble != Trouble::kChaos) return;
  for (int count = schedule_.Between(1, 4); count > 0; --count) {
    schedule_.After(schedule_.Millis(300, schedule_.OneIn(2) ? 2000 : 15000), [this] {
      Worker& victim = *workers_[schedule_.Bits() % workers_.size()];
      const int how = static_cast<int>(Trouble::kKill) + schedule_.Between(0, 2);
      if (victim.running()) Harm(victim, static_cast<Trouble>(how));
    });
  }
}

Launcher::~Launcher() = default;

void Launcher::Tick() {
  for (const auto& worker : workers_) worker->Tick();
}

bool Launcher::done() const {
  return launches_due_ == 0 && std::none_of(workers_.begin(), workers_.end(),
                                            [](const auto& worker) { return worker->running(); });
}

void Launcher::Launch(int rank, Time delay) {
  ++launches_due_;
  schedule_.After(delay, [this, rank] {
    --launches_due_;
    workers_.push_back(std::make_unique<Worker>(*this, rank, model_.plan().world_size));
  });
}

void Launcher::LaunchIntruder() {
  const Plan& plan = model_.plan();
  const bool larger = plan.trouble == Trouble::kWrongWorldSize;
  workers_.push_back(std::make_unique<Worker>(*this, larger ? plan.world_size : plan.culprit,
                                              plan.world_size + (larger ? 1 : 0)));
  intruder_ = workers_.back().get();
}

// Now and then, a fault from which the worker must recover unnoticed. It comes while the messages
// of the call just made are in flight.
void Launcher::Disturb(Worker& worker) {
  if (!schedule_.OneIn(6)) return;
  schedule_.After(schedule_.Millis(0, 3 * model_.plan().latency_ms), [this, &worker] {
    if (!worker.running() || schedule_.now() < worker.calm_at) return;
    if (worker.waiting() && schedule_.OneIn(25) && pauses_left_-- > 0) {
      worker.calm_at = schedule_.now() + seconds(10);
      const bool freeze = schedule_.OneIn(2);
      schedule_.Count(freeze ? "fault: short freeze" : "fault: cut that neither end notices");
      return freeze ? worker.Freeze(schedule_.Millis(100, 8000)) : worker.Cut({}, {});
    }
    worker.calm_at = schedule_.now() + std::chrono::milliseconds(600);
    const auto cut = [this, &worker](int notice_ms) {
      const Time noticed = schedule_.Millis(0, notice_ms);
      worker.Cut(noticed, schedule_.Millis(0, 600));
    };
    const bool twice = schedule_.OneIn(4);
    schedule_.Count(twice ? "fault: cut while reconnecting" : "fault: cut");
    cut(twice ? 30 : 300);
    if (twice) schedule_.After(schedule_.Millis(30, 100), [cut] { cut(30); });
  });
}

// A fault that outlasts the coordinator's patience.
void Launcher::Harm(Worker& worker, Trouble how) {
  model_.OnHarm(worker.rank());
  if (how == Trouble::kLongFreeze) return worker.Freeze(schedule_.Millis(11000, 14000));
  if (how == Trouble::kOutage) return worker.CutOff(schedule_.Millis(1500, 4000));
  worker.Kill(!schedule_.OneIn(3));
  Launch(worker.rank(), schedule_.Millis(0, 2000));
}

}  // namespace gradcoord::sim
