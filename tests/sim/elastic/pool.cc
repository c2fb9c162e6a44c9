#include "pool.h"

#include <algorithm>
#include <utility>

namespace gradcoord::sim {
namespace {

using std::chrono::seconds;

Course MakeCourse(std::string name, Schedule& schedule) {
  Course course{.name = std::move(name),
                .elastic = !schedule.OneIn(5),
                .min_workers = schedule.Between(1, 4),
                .steps = static_cast<uint64_t>(schedule.Between(3, 14)),
                .latency_ms = schedule.OneIn(2) ? 1 : 30,
                .gentle = schedule.OneIn(3)};
  course.max_workers = course.min_workers + (course.elastic ? schedule.Between(0, 3) : 0);
  if (course.elastic && schedule.OneIn(3)) {
    course.multiple_of = schedule.Between(2, 3);
    course.max_workers = course.smallest() + schedule.Between(0, 3);
  }
  schedule.Count(course.elastic ? "job: elastic" : "job: fixed, with state");
  schedule.Trace([&] {
    return course.name + ", " + std::to_string(course.steps) + " steps on " +
           std::to_string(course.min_workers) + " to " + std::to_string(course.max_workers) +
           " by " + std::to_string(course.multiple_of);
  });
  return course;
}

}  // namespace

Pool::Pool(std::string name, Site& site, Schedule& schedule)
    : site_(site),
      schedule_(schedule),
      ledger_(MakeCourse(std::move(name), schedule), site, schedule),
      course_(ledger_.course()),
      changes_left_(schedule.Between(0, 5)),
      quiet_step_(schedule.OneIn(200) ? 2 : 0),
      slow_last_rank_(schedule.OneIn(100)) {
  const int spares = course_.elastic ? 1 : 0;
  const int count = schedule.Between(course_.smallest(), course_.max_workers + spares);
  for (int rank = 0; rank < count; ++rank) Launch(rank, schedule.Millis(0, 300));
}

void Pool::Tick() {
  for (const auto& trainee : trainees_) {
    trainee->Tick();
    if (trainee->running() && !trainee->joining()) busy_at_ = schedule_.now();
  }
  if (finished_ && schedule_.now() - busy_at_ >= seconds(45)) DismissStragglers();
}

bool Pool::done() const {
  return finished_ && launches_due_ == 0 &&
         std::none_of(trainees_.begin(), trainees_.end(),
                      [](const auto& trainee) { return trainee->running(); });
}

// Changes come while the messages of the call just made are in flight.
void Pool::OnCall(Trainee& trainee) {
  trainee.Disturb(pauses_left_);
  if (changes_left_ == 0 || !schedule_.OneIn(trainee.joining() ? 15 : 5 * course_.max_workers)) {
    return;
  }
  --changes_left_;
  schedule_.After(schedule_.Millis(0, 3 * course_.latency_ms), [this, &trainee] {
    if (trainee.running()) Change(trainee);
  });
}

void Pool::OnOrphanedResult(Trainee& trainee) {
  if (course_.gentle || !schedule_.OneIn(2)) return;
  schedule_.After(schedule_.Millis(0, 20), [this, &trainee] { Kill(trainee); });
}

Time Pool::PauseAfter(uint64_t step) {
  if (step != quiet_step_) return {};
  schedule_.Count("fault: an hour between rounds");
  return std::chrono::hours(1);
}

Time Pool::PauseAtEnd() {
  if (!slow_last_rank_) return {};
  schedule_.Count("fault: a last rank that finishes late");
  return std::chrono::minutes(15);
}

void Pool::OnFinished(const Trainee& trainee) {
  if (trainee.closed_well()) finishers_.push_back(&trainee);
  if (std::exchange(finished_, true) || !course_.elastic) return;
  for (const auto& other : trainees_) {
    if (other->joining() && other->admitted()) spares_.push_back(other.get());
  }
}

void Pool::OnGone(const Trainee& trainee) {
  if (finished_) return;
  const bool needed = Usable() < course_.smallest();
  if (needed && course_.elastic) schedule_.Count("fault: below the minimum");
  if (needed || !course_.elastic || schedule_.OneIn(2)) {
    Launch(trainee.identity().rank(), schedule_.Millis(0, schedule_.OneIn(8) ? 20000 : 2000));
  }
}

void Pool::Launch(int rank, Time delay) {
  ++launches_due_;
  schedule_.After(delay, [this, rank] {
    --launches_due_;
    if (!finished_) Add(rank, static_cast<int>(trainees_.size()));
  });
}

void Pool::Add(int rank, int host) {
  v1::Join identity;
  identity.set_job(course_.name);
  identity.set_rank(course_.elastic ? 0 : rank);
  identity.set_world_size(course_.elastic ? 1 : course_.max_workers);
  identity.set_min_workers(course_.elastic ? course_.min_workers : 0);
  identity.set_max_workers(course_.elastic ? course_.max_workers : 0);
  identity.set_multiple_of(course_.multiple_of);
  trainees_.push_back(std::make_unique<Trainee>(identity, host, static_cast<Supervisor&>(*this),
                                                ledger_, site_, schedule_));
}

int Pool::Usable() const {
  return launches_due_ + static_cast<int>(std::ranges::count_if(trainees_, [&](const auto& each) {
           return each->running() && !ledger_.MayBeDrained(each->account().host);
         }));
}

void Pool::Change(Trainee& trainee) {
  switch (schedule_.Between(course_.elastic ? -3 : 2, course_.gentle ? 3 : 9)) {
    case -3:
    case -2:
    case -1:
      return Drain(trainee);
    case 0:
    case 1:
      schedule_.Count("change: newcomer");
      return Launch(0, {});
    case 2:
    case 3:
      schedule_.Count("change: asked to leave");
      ledger_.OnAskedToLeave();
      return trainee.AskToLeave();
    case 4:
      schedule_.Count("change: most workers killed");
      for (const auto& other : trainees_) {
        if (other.get() != &trainee) Kill(*other);
      }
      return;
    case 5:
      schedule_.Count("change: long freeze");
      trainee.Harm(seconds(25));
      return trainee.Freeze(schedule_.Millis(11000, 20000));
    case 6:
      schedule_.Count("change: long outage");
      trainee.Harm(seconds(10));
      return trainee.CutOff(schedule_.Millis(1500, 4000));
    case 7:
      schedule_.Count("change: interrupted call");
      return trainee.Interrupt();
    default:
      schedule_.Count("change: worker killed");
      return Kill(trainee);
  }
}

void Pool::Drain(const Trainee& trainee) {
  const bool by_host = schedule_.OneIn(2);
  v1::DrainRequest request;
  request.set_job(course_.name);
  by_host ? request.set_host(trainee.account().host) : request.set_rank(trainee.account().rank);
  site_.Drain(request, [this, by_host](const v1::DrainReply& reply, bool stored) {
    const auto is_there = [&](const auto& each) { return each->account().host == reply.host(); };
    ledger_.OnDrain(reply.host(), reply.epoch(),
                    stored && (by_host || std::ranges::count_if(trainees_, is_there) == 1));
    while (!finished_ && Usable() < course_.smallest()) Launch(0, schedule_.Millis(0, 2000));
    if (!stored || finished_) return;
    schedule_.Count(by_host ? "change: host drained" : "change: rank drained");
    if (!by_host || schedule_.OneIn(2)) return;
    schedule_.Count("change: newcomer on a drained host");
    Add(0, static_cast<int>(std::ranges::find_if(trainees_, is_there) - trainees_.begin()));
  });
}

void Pool::Kill(Trainee& trainee) {
  if (!trainee.running()) return;
  trainee.Harm(std::nullopt);
  trainee.Kill(!schedule_.OneIn(4));
  OnGone(trainee);
}

// Who comes as the job finishes may find no job, and wait for a new one.
void Pool::DismissStragglers() {
  const bool finished_well = std::any_of(finishers_.begin(), finishers_.end(), [&](auto* trainee) {
    return ledger_.Untroubled(trainee->account());
  });
  // With no store, only the coordinator that saw the end knows of it.
  const bool remembered = site_.climate().stored ||
                          std::none_of(finishers_.begin(), finishers_.end(), [&](auto* trainee) {
                            return site_.IsOver(trainee->account().term);
                          });
  for (const auto& trainee : trainees_) {
    if (!trainee->running()) continue;
    if (remembered && finished_well && !trainee->account().may_blame &&
        std::find(spares_.begin(), spares_.end(), trainee.get()) != spares_.end()) {
      ledger_.Violate(trainee->account(), "was never told that the job had finished");
    }
    trainee->Harm(std::nullopt);
    trainee->Kill(true);
  }
}

}  // namespace gradcoord::sim
