#include "launcher.h"

#include <algorithm>
#include <map>
#include <utility>

#include "sim/calls.h"

namespace gradcoord::sim {

using std::chrono::seconds;

namespace {

v1::Join Identity(const std::string& job, int rank, int world_size) {
  v1::Join join;
  join.set_job(job);
  join.set_rank(rank);
  join.set_world_size(world_size);
  return join;
}

}  // namespace

// A training thread: it runs the program, and starts it again after each rejoin.
class Launcher::Worker final : public Process {
 public:
  Worker(Launcher& launcher, int rank, int world_size)
      : Process(Identity(launcher.model_.plan().name, rank, world_size), rank,
                launcher.model_.plan().latency_ms, /*patient=*/false, launcher.site_,
                launcher.schedule_),
        launcher_(launcher),
        plan_(launcher.model_.plan()) {
    After({}, [this] { Join(); });
  }

  int rank() const { return identity().rank(); }

  void OnArrival(const v1::WorkerMessage& message) override {
    if (message.has_contribution()) model().OnArrival(rank(), message.contribution().round());
  }

  void OnAlarmSent() override { model().OnAlarmSent(); }

  void OnAnnounced(const Roster& roster, int rank, uint64_t term) override {
    Process::OnAnnounced(roster, rank, term);
    model().OnFormed(roster.formation);
  }

 private:
  Model& model() { return launcher_.model_; }

  void Join() {
    model().OnRejoin(formation_, rank());
    joining_ = true;
    StartCall().Join(now());
    Disturb(launcher_.pauses_left_);
  }

  void Leave() {
    session().Leave(now());
    Disturb(launcher_.pauses_left_);
  }

  void OnClosed(bool confirmed) override {
    if (!confirmed && lingers_ && launcher_.site_.struck()) {
      model().OnUnconfirmedLeave(rank());
    }
  }

  void OnJoined(const test::Answer& answer) {
    const bool intruder = this == launcher_.intruder_;
    if (answer.error) {
      model().CheckJoinError(rank(), *answer.error, intruder);
      if (intruder) schedule().Count("outcome: intruder refused");
      if (!intruder && answer.error->kind == ErrorKind::kJoin) launcher_.Launch(rank(), seconds(2));
      lingers_ = false;
      return After({}, [this] { Leave(); });
    }
    if (intruder) return model().Violate(rank(), "lost its rank to an intruder");
    if (formation_ != 0) schedule().Count("outcome: rejoined");
    formation_ = roster().formation;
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

  void OnAnswer(const test::Answer& answer) override {
    if (std::exchange(joining_, false)) return OnJoined(answer);
    const int index = calls_.back();
    calls_.pop_back();
    model().CheckAnswer(formation_, index, rank(), answer, in_result(), term());
    if (answer.result.has_declared()) {
      layouts_[plan_.program[index].group] = answer.result.declared();
    }
    if (!answer.error || answer.error->kind <= ErrorKind::kReplica) return Continue();

    // A new coordinator cannot know whom a group that never opened was meant for.
    const bool unknown = plan_.trouble == Trouble::kWrongMembers && launcher_.site_.struck();
    if (failures_.empty() && !unknown)
      model().Violate(rank(), "had no callback for: " + answer.error->message);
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
    model().OnCall(formation_, index);
    MakeCall(plan_, formation_, index, rank(), mistake, layouts_[plan_.program[index].group],
             StartCall(), now());
    if (mistake == Trouble::kSecondClaim || mistake == Trouble::kWrongWorldSize) {
      launcher_.LaunchIntruder();
    }
    if (mistake >= Trouble::kKill && mistake != Trouble::kChaos) {
      StopDisturbing();
      After({}, [this, mistake] { launcher_.Harm(*this, mistake); });
    }
    Disturb(launcher_.pauses_left_);
  }

  Launcher& launcher_;
  const Plan& plan_;
  int formation_ = 0;
  std::vector<int> calls_;  // Those left in this epoch, the next one last.
  std::map<int, v1::Declared> layouts_;
  std::vector<Error> failures_;  // This epoch's callbacks.
  bool joining_ = false;
  bool lingers_ = true;  // It has a rank to give up.
  bool stuck_ = false;
  bool failed_ = false;
};

Launcher::Launcher(Plan plan, Site& site, Schedule& schedule)
    : model_(std::move(plan), site, schedule), site_(site), schedule_(schedule) {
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

// A fault that outlasts the coordinator's patience.
void Launcher::Harm(Worker& worker, Trouble how) {
  model_.OnHarm(worker.rank());
  if (how == Trouble::kLongFreeze) return worker.Freeze(schedule_.Millis(11000, 14000));
  if (how == Trouble::kOutage) return worker.CutOff(schedule_.Millis(1500, 4000));
  worker.Kill(!schedule_.OneIn(3));
  Launch(worker.rank(), schedule_.Millis(0, 2000));
}

}  // namespace gradcoord::sim
