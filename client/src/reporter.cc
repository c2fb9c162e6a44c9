#include "gradcoord/client/reporter.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <ranges>
#include <utility>

#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "gradcoord/v1/stream.pb.h"

namespace gradcoord {
namespace {

// A look that takes longer is probably waiting for a lock that the training thread holds.
constexpr Time kLookPatience = std::chrono::seconds(1);
constexpr size_t kListedRanks = 1024;
constexpr size_t kListedGroups = 32;
constexpr size_t kWordBytes = 128;
constexpr size_t kFrameBytes = 300;

Time SteadyNow() {
  return std::chrono::duration_cast<Time>(std::chrono::steady_clock::now().time_since_epoch());
}

bool MayBeLong(Phase phase) { return phase >= Phase::kEvaluation; }

void Encode(const OpenCollective& collective, v1::EngineWait& wait) {
  wait.set_group(Printable(collective.group, kWordBytes));
  wait.set_call(Printable(collective.call, kWordBytes));
  // With too many to list, the coordinator must not take all ranks for the group's members.
  if (collective.ranks.size() > kListedRanks) return;
  wait.mutable_ranks()->Assign(collective.ranks.begin(), collective.ranks.end());
  wait.set_number(collective.number);
}

}  // namespace

Reporter::Reporter(bool is_watched, const std::function<Time()>& clock)
    : is_watched_(is_watched),
      clock_(clock ? clock : SteadyNow),
      is_used_(is_watched),
      marked_at_(clock_()) {
  if (clock) schedule_.emplace(-1);
}

Phase Reporter::SetPhase(Phase phase) {
  const std::lock_guard lock(mutex_);
  is_used_ = is_timed_ = true;
  Settle();
  return std::exchange(phase_, phase);
}

void Reporter::SetStep(int64_t number) {
  const std::lock_guard lock(mutex_);
  is_used_ = is_numbered_ = true;
  Settle();
  step_ = number;
}

void Reporter::Mark() {
  const std::lock_guard lock(mutex_);
  is_used_ = true;
  Settle();
}

void Reporter::EnterEngine(std::string_view call) {
  const std::lock_guard lock(mutex_);
  is_used_ = true;
  Settle();
  if (engine_depth_++ > 0) return;
  engine_call_ = call;
  ++engine_calls_;
}

void Reporter::LeaveEngine() {
  const std::lock_guard lock(mutex_);
  Settle();
  engine_depth_ = std::max(engine_depth_ - 1, 0);
}

bool Reporter::in_engine() const {
  const std::lock_guard lock(mutex_);
  return engine_depth_ > 0 || phase_ == Phase::kEngine;
}

void Reporter::SetRole(uint32_t role) {
  const std::lock_guard lock(mutex_);
  role_ = role;
}

void Reporter::SetWork(const std::optional<PhaseTimes>& times) {
  const std::lock_guard lock(mutex_);
  has_device_clock_ = true;
  device_work_ = times;
}

uint64_t Reporter::marks() const {
  const std::lock_guard lock(mutex_);
  return marks_;
}

void Reporter::Saw(Sighting sighting) {
  const std::lock_guard lock(mutex_);
  awaits_look_ = false;
  KeepStack(sighting.stack);
  if (sighting.marks != marks_) return;
  // A loop that polls is caught outside its sleep now and then, so one odd look is no sign of life.
  const bool is_elsewhere = sighting_ && sighting.place != usual_place_;
  const bool has_moved = is_elsewhere && was_elsewhere_;
  if (has_moved || !sighting_) usual_place_ = sighting.place;
  was_elsewhere_ = is_elsewhere && !has_moved;
  if (has_moved || (sighting_ && sighting.entered != sighting_->entered)) ++seen_moves_;
  seen_collectives_ = 0;
  for (const auto& [group, entered] : sighting.entered) seen_collectives_ += entered;
  has_news_ |= sighting.collective != (sighting_ ? sighting_->collective : std::nullopt);
  sighting_ = std::move(sighting);
}

void Reporter::SawStack(std::string_view stack) {
  const std::lock_guard lock(mutex_);
  KeepStack(stack);
}

// Ranks that share a machine take its cores from each other, which is no fault of any of them.
// Across machines, a host that is overloaded is just what should be found.
void Reporter::BeginEpoch(bool on_one_machine) {
  const std::lock_guard lock(mutex_);
  discounts_contention_ = on_one_machine;
  Settle();
  phase_ = Phase::kOther;
  work_ = {};
  wants_stack_ = has_asked_for_stack_ = false;
  stack_.reset();
}

void Reporter::BeginCall(v1::Step* step) {
  if (!is_used_) {
    if (step != nullptr) step->clear_work();
    return;
  }
  const std::lock_guard lock(mutex_);
  Settle();
  in_call_ = true;
  // One that was stamped has its times, or no `work`.
  if (step == nullptr || !step->has_work() || !step->work().phase_us().empty()) return;
  in_step_ = step->mode() == v1::STEP_MODE_FINISH;
  if (is_numbered_) {
    step->set_number(*step_);
  } else if (step->settings().has_step()) {
    step_ = step->settings().step();
  }
  const PhaseTimes own = std::exchange(work_, {});
  const std::optional<PhaseTimes> times =
      has_device_clock_ ? std::exchange(device_work_, std::nullopt) : own;
  if (!is_timed_ || !times) return step->clear_work();
  v1::Work& work = *step->mutable_work();
  work.set_role(work.role() ^ role_);
  work.mutable_phase_us()->Reserve(static_cast<int>(times->size()));
  for (const Time time : *times) work.add_phase_us(std::max(time, Time::zero()).count());
}

void Reporter::EndCall(bool succeeded) {
  if (!is_used_) return;
  const std::lock_guard lock(mutex_);
  Settle();
  in_call_ = false;
  if (std::exchange(in_step_, false) && succeeded && step_ && *step_ < INT64_MAX) ++*step_;
}

void Reporter::WantStack() {
  const std::lock_guard lock(mutex_);
  wants_stack_ = true;
  if (!is_watched_) KeepStack("");
}

bool Reporter::Poll(Time heartbeat_interval, std::vector<bool>& looks) {
  const std::lock_guard lock(mutex_);
  const Time now = clock_();
  const bool is_overdue = awaits_look_ && now - asked_at_ >= kLookPatience;
  if (is_overdue) sighting_.reset();  // The thread has left that wait, to be holding the lock.
  if (is_overdue && wants_stack_ && !std::exchange(has_asked_for_stack_, true)) {
    looks.push_back(true);
  }
  const bool is_quiet =
      now - marked_at_ >= heartbeat_interval / 2 && now - asked_at_ >= heartbeat_interval;
  if (is_watched_ && !awaits_look_ && (wants_stack_ || is_quiet)) {
    awaits_look_ = true;
    asked_at_ = now;
    looks.push_back(false);
  }
  return std::exchange(has_news_, false);
}

void Reporter::Report(uint64_t epoch, v1::Heartbeat& heartbeat) {
  const std::lock_guard lock(mutex_);
  if (stack_) heartbeat.set_stack(*std::exchange(stack_, std::nullopt));
  if (!is_used_) return;
  v1::Progress& progress = *heartbeat.mutable_progress();
  progress.set_epoch(epoch);
  if (step_) progress.set_step(*step_);
  progress.set_phase_us((clock_() - marked_at_).count());
  if (in_call_) ++seen_moves_;  // It waits for others, perhaps for a key, and does not hang.
  progress.set_moves(marks_ + seen_moves_);
  progress.set_collectives(is_watched_ ? seen_collectives_ : engine_calls_);

  const bool says_so = engine_depth_ > 0 || phase_ == Phase::kEngine;
  const bool is_seen = sighting_ && (sighting_->collective || sighting_->sees_waits);
  const bool waits = !in_call_ && (is_seen ? sighting_->collective.has_value() : says_so);
  const Phase phase = SeenPhase();
  progress.set_phase(static_cast<v1::Phase>(waits ? Phase::kEngine : phase));
  if (waits) {
    v1::EngineWait& wait = *progress.mutable_wait();
    Encode(is_seen ? *sighting_->collective : OpenCollective{.call = engine_call_}, wait);
    wait.set_between_steps(sighting_ && sighting_->at_barrier &&
                           (phase == Phase::kOther || MayBeLong(phase)));
  }
  if (!sighting_) return;
  for (const auto& [group, entered] : sighting_->entered | std::views::take(kListedGroups)) {
    (*progress.mutable_entered())[Printable(group, kWordBytes)] = entered;
  }
}

// Makes a mark, and books the time since the last.
void Reporter::Settle() {
  const Time now = clock_();
  const Time contention = is_timed_ && discounts_contention_ ? TimeWithoutACore() : Time::zero();
  if (!in_call_ && engine_depth_ == 0 && phase_ != Phase::kEngine) {
    work_[static_cast<size_t>(phase_)] += std::max(now - marked_at_ - contention, Time::zero());
  }
  marked_at_ = now;
  ++marks_;
  sighting_.reset();
}

// Since the last call, of the thread that first set a phase. Zero if the kernel does not count it.
Time Reporter::TimeWithoutACore() {
  if (!schedule_) schedule_.emplace(open("/proc/thread-self/schedstat", O_RDONLY | O_CLOEXEC));
  std::array<char, 80> line{};
  const ssize_t size = schedule_->get() < 0 ? 0 : pread(schedule_->get(), line.data(), 79, 0);
  const char* const begin = line.data();
  const char* const end = begin + std::max<ssize_t>(size, 0);
  const char* const gap = std::find(begin, end, ' ');
  int64_t nanoseconds = 0;
  if (gap == end || std::from_chars(gap + 1, end, nanoseconds).ec != std::errc()) return {};
  const auto total = std::chrono::duration_cast<Time>(std::chrono::nanoseconds(nanoseconds));
  return total - std::exchange(without_a_core_, total);
}

void Reporter::KeepStack(std::string_view stack) {
  if (!std::exchange(wants_stack_, false)) return;
  has_asked_for_stack_ = false;
  has_news_ = true;
  std::string& kept = stack_.emplace();
  while (!stack.empty()) {
    const size_t end = std::min(stack.find('\n'), stack.size());
    const std::string frame = Printable(Trim(stack.substr(0, end)), kFrameBytes);
    if (kept.size() + frame.size() >= limits::kStackBytes) break;
    kept += (kept.empty() ? "" : "\n") + frame;
    stack.remove_prefix(std::min(end + 1, stack.size()));
  }
}

// The thread's own word counts, unless it says little or a look has found a reason to be patient.
Phase Reporter::SeenPhase() const {
  const Phase seen = sighting_ ? sighting_->phase.value_or(phase_) : phase_;
  const bool is_vague = phase_ == Phase::kOther || phase_ == Phase::kEngine;
  return is_vague || (MayBeLong(seen) && !MayBeLong(phase_)) ? seen : phase_;
}

}  // namespace gradcoord
