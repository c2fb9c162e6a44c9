#include "progress/reports.h"

#include <algorithm>
#include <chrono>

#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "gradcoord/proto/describe.h"

namespace gradcoord::server {
namespace {

// Heartbeats come every second, or in a very large job every two.
constexpr Time kBelieved = std::chrono::seconds(4);
// A rank whose interpreter is locked takes a second, after the heartbeat that asks it.
constexpr Time kStackPatience = std::chrono::seconds(3);

bool IsLong(const v1::Progress& progress) { return progress.phase() >= v1::PHASE_EVALUATION; }

// What its lists and words take once it is parsed.
size_t BytesToCharge(const v1::Progress& progress, size_t encoded) {
  return encoded + sizeof(int32_t) * progress.wait().ranks_size() +
         2 * kMapEntryBytes * progress.entered_size();
}

// Enough to tell that the rank moves or waits, so that it is not taken to hang.
v1::Progress WithoutLists(const v1::Progress& progress) {
  v1::Progress plain;
  if (progress.has_step()) plain.set_step(progress.step());
  plain.set_phase(progress.phase());
  plain.set_phase_us(progress.phase_us());
  plain.set_moves(progress.moves());
  plain.set_collectives(progress.collectives());
  if (progress.has_wait()) plain.mutable_wait()->set_between_steps(progress.wait().between_steps());
  return plain;
}

}  // namespace

void Reports::OnHeartbeat(int rank, uint64_t epoch, const v1::Heartbeat& heartbeat, Time now) {
  Report& report = reports_[rank];
  if (heartbeat.has_stack() && report.stack_asked_at) {
    report.stack_asked_at.reset();
    const std::string& stack = heartbeat.stack();
    const bool fits = stack.size() <= limits::kStackBytes && Charge(report, stack.size());
    report.stack = fits ? stack : "";
    report.stack_at = now;
  }
  const v1::Progress& progress = heartbeat.progress();
  if (!heartbeat.has_progress() || progress.epoch() != epoch) return;
  const bool has_moved = !report.progress || report.progress->moves() != progress.moves();
  const bool was_waiting = report.progress && report.progress->has_wait();
  // A look can find that a wait or a long phase is over, before it finds the thread to move.
  const bool has_emerged = (was_waiting && !progress.has_wait()) ||
                           (!has_moved && IsLong(*report.progress) && !IsLong(progress));
  if (has_moved || has_emerged) report.still_since = now;
  if (progress.has_wait() && (has_moved || !was_waiting)) report.waiting_since = now;
  if (progress.has_wait()) report.waiting_until = now;
  waiting_ += static_cast<int>(progress.has_wait()) - static_cast<int>(was_waiting);
  report.heard = now;
  const size_t bytes = progress.ByteSizeLong();
  if (bytes <= limits::kProgressBytes && Charge(report, BytesToCharge(progress, bytes))) {
    report.progress = progress;
  } else {
    report.progress = WithoutLists(progress);
  }
}

void Reports::OnRound(int rank, Time now) {
  Report& report = reports_[rank];
  if (!report.progress) return;
  report.still_since = report.round_at = now;
  waiting_ -= static_cast<int>(report.progress->has_wait());
  report.progress->clear_wait();
  if (!report.progress->entered().empty()) report.progress->clear_entered();
}

const v1::EngineWait* Reports::WaitOf(int rank, Time now) const {
  const Report& report = reports_[rank];
  const bool waits = report.progress && report.progress->has_wait();
  return waits && now - report.heard < kBelieved ? &report.progress->wait() : nullptr;
}

Time Reports::Stillness(int rank, Time now) const {
  const Report& report = reports_[rank];
  if (!report.progress) return Time::max();
  if (IsLong(*report.progress)) return Time::zero();
  return now - std::max(report.still_since, report.waiting_until);
}

void Reports::WantStack(int rank, Time now) { reports_[rank].stack_asked_at = now; }

bool Reports::AwaitsStack(int rank, Time now) const {
  const std::optional<Time>& asked_at = reports_[rank].stack_asked_at;
  return asked_at && now - *asked_at < kStackPatience;
}

const std::string* Reports::PresentStack(int rank) const {
  const Report& report = reports_[rank];
  return report.stack && report.stack_at >= report.still_since ? &*report.stack : nullptr;
}

std::string Reports::Where(int rank) const {
  const std::optional<v1::Progress>& progress = reports_[rank].progress;
  if (!progress) return "";
  return (progress->has_step() ? ", in step " + std::to_string(progress->step()) : "") +
         ", in phase " + Quote(proto::PhaseWord(progress->phase()));
}

void Reports::Tell(int rank, Time now, v1::MemberStatus& status) const {
  const Report& report = reports_[rank];
  if (!report.progress) return;
  if (report.progress->has_step()) status.set_step(report.progress->step());
  status.set_phase(report.progress->phase());
  const Time in_phase = std::max(Time(report.progress->phase_us()), Time::zero());
  status.set_phase_ms(std::min(in_phase, now - report.still_since).count() / 1000);
  status.set_collectives(report.progress->collectives());
}

// A report and a stack each keep the room of their largest contents.
bool Reports::Charge(Report& report, size_t bytes) {
  if (2 * bytes <= report.charged) return true;
  const size_t more = 2 * bytes - report.charged;
  if (memory_.bytes() + more > most_bytes_ || memory_.Grow(more)) return false;
  report.charged += more;
  return true;
}

}  // namespace gradcoord::server
