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
constexpr size_t kPlainBytes = 64;  // A report of no more has no lists, and is not charged.

}  // namespace

void Reports::OnHeartbeat(int rank, uint64_t epoch, const v1::Heartbeat& heartbeat, Time now) {
  Report& report = reports_[rank];
  if (heartbeat.has_stack() && report.stack_asked_at) {
    report.stack_asked_at.reset();
    const std::string& stack = heartbeat.stack();
    const bool fits = stack.size() <= limits::kStackBytes && Charge(report, 0, stack.size());
    report.stack = fits ? stack : "";
    report.stack_at = now;
  }
  const v1::Progress& progress = heartbeat.progress();
  if (!heartbeat.has_progress() || progress.epoch() != epoch) return;
  const size_t bytes = progress.ByteSizeLong();
  if (bytes > limits::kProgressBytes || (bytes > kPlainBytes && !Charge(report, bytes, 0))) return;

  const bool has_moved = !report.progress || report.progress->moves() != progress.moves();
  const bool was_waiting = report.progress && report.progress->has_wait();
  if (has_moved) report.still_since = now;
  if (has_moved || !was_waiting) report.waiting_since = now;
  waiting_ += static_cast<int>(progress.has_wait()) - static_cast<int>(was_waiting);
  report.heard = now;
  report.progress = progress;
}

void Reports::OnRound(int rank, Time now) {
  Report& report = reports_[rank];
  if (!report.progress) return;
  report.still_since = now;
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
  return report.progress->phase() >= v1::PHASE_EVALUATION ? Time::zero() : now - report.still_since;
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

// A message keeps the room of its largest contents, and parsed takes several times its bytes.
bool Reports::Charge(Report& report, size_t progress_bytes, size_t stack_bytes) {
  constexpr size_t kParsed = 16;
  const size_t needed = 2 * std::max(kParsed * progress_bytes, stack_bytes);
  if (needed <= report.charged) return true;
  if (memory_.Grow(needed - report.charged)) return false;
  report.charged = needed;
  return true;
}

}  // namespace gradcoord::server
