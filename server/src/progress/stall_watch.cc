#include "progress/stall_watch.h"

#include <algorithm>
#include <chrono>
#include <string_view>
#include <utility>

#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "gradcoord/proto/convert.h"
#include "rounds/waits.h"

namespace gradcoord::server {
namespace {

constexpr Time kCrossingInterval = std::chrono::milliseconds(250);
constexpr Time kShownWait = std::chrono::seconds(2);
constexpr size_t kAskedStacks = 8;

int64_t Milliseconds(Time time) { return time.count() / 1000; }

}  // namespace

std::optional<StallWatch::Failure> StallWatch::Tick(Groups& groups, Time now) {
  std::vector<Group*> blocked;
  for (auto& [name, group] : groups) {
    if (group.blocked()) blocked.push_back(&group);
  }
  if (auto deadlock = FindDeadlock(blocked, roster_)) return Failure{*std::move(deadlock)};
  if (now >= next_crossing_check_) {
    next_crossing_check_ = now + kCrossingInterval;
    if (auto crossed = FindCrossedWaits(roster_, now)) return Failure{*std::move(crossed)};
  }

  // The oldest round's search covers what it waits for, but others may wait for other ranks. So a
  // few take turns with each tick, and a tick's cost stays within a few times the job's size.
  constexpr ptrdiff_t kFollowed = 8;
  std::erase_if(blocked, [&](const Group* group) { return group->age(now) < warning() / 2; });
  if (std::ssize(blocked) > kFollowed) {
    const auto turn = static_cast<ptrdiff_t>(now / Coordinator::kTick * kFollowed % blocked.size());
    std::ranges::rotate(blocked, blocked.begin() + turn);
    blocked.resize(kFollowed);
  }
  const std::optional<HoldUp> in_engine = FollowEngine(roster_, warning() / 2, now);
  if (!in_engine && blocked.empty()) {
    if (std::exchange(warned_of_, std::nullopt)) roster_.history.OnHangOver();
  }
  if (in_engine) {
    if (auto failure = Judge(*in_engine, now)) return failure;
    if (IsReadyToWarn(*in_engine, now) && warned_of_ != in_engine->behind) Warn(*in_engine, now);
  }
  for (Group* group : blocked) {
    const HoldUp hold_up = FollowRound(*group, roster_, now);
    if (auto failure = Judge(hold_up, now)) return failure;
    const bool is_told = in_engine && warned_of_ == hold_up.behind;
    if (IsReadyToWarn(hold_up, now) && group->MarkWarned() && !is_told) Warn(hold_up, now);
  }
  return std::nullopt;
}

void StallWatch::Report(const Groups& groups, Time now, v1::JobStatus& status) const {
  const Time least = std::min(kShownWait, warning());
  std::optional<HoldUp> worst = FollowEngine(roster_, least, now);
  const Group* oldest = nullptr;
  for (const auto& [name, group] : groups) {
    if (group.blocked() && (!oldest || group.age(now) > oldest->age(now))) oldest = &group;
  }
  if (oldest != nullptr && oldest->age(now) >= least) {
    HoldUp in_round = FollowRound(*oldest, roster_, now);
    if (!worst || in_round.hung > worst->hung) worst = std::move(in_round);
  }
  if (!worst) return;
  v1::JobStatus::HoldUp& out = *status.mutable_hold_up();
  out.mutable_waiting()->Assign(worst->waiting.begin(), worst->waiting.end());
  out.mutable_behind()->Assign(worst->behind.begin(), worst->behind.end());
  out.set_age_ms(Milliseconds(worst->age));
  out.set_hung_ms(Milliseconds(worst->hung));
  out.set_is_hang(worst->hung >= warning());
  out.set_message(Printable(Explain(*worst, warning(), roster_, now).message, limits::kErrorBytes));
}

void StallWatch::ReportStacks(bool all, size_t& room, v1::JobStatus& status) const {
  std::map<std::string_view, v1::JobStatus::Stack*> kinds;
  const auto add = [&](int rank, const std::string& frames) {
    if (room == 0) return status.set_truncated(true);
    v1::JobStatus::Stack*& kind = kinds[frames];
    if (kind == nullptr) {
      (kind = status.add_stacks())->set_frames(frames);
      room -= std::min(room, frames.size());
    }
    kind->add_ranks(rank);
  };
  for (int rank = 0; all && rank < roster_.size(); ++rank) {
    const Reports::Report& report = roster_.reports[rank];
    if (report.stack && !report.stack_asked_at && roster_[rank].stream) add(rank, *report.stack);
  }
  if (all) return;
  const bool has_stalled = status.failure().kind() == v1::ERROR_KIND_STALL;
  if (!has_stalled && !status.hold_up().is_hang()) return;
  for (const int rank : has_stalled ? status.failure().ranks() : status.hold_up().behind()) {
    const std::string* stack = roster_.reports.PresentStack(rank);
    if (stack != nullptr && !stack->empty()) add(rank, *stack);
  }
}

std::optional<StallWatch::Failure> StallWatch::Judge(const HoldUp& hold_up, Time now) {
  Reports& reports = roster_.reports;
  std::vector<int> reporting = hold_up.behind;
  std::erase_if(reporting, [&](int rank) {
    return !reports[rank].progress || roster_[rank].state != Peer::State::kPresent;
  });
  const bool hangs = hold_up.hung >= config_.stall_timeout;
  if (hangs || hold_up.age >= std::max(config_.busy_timeout, config_.stall_timeout)) {
    return Failure{Explain(hold_up, warning(), roster_, now), std::move(reporting)};
  }
  reporting.resize(hold_up.hung >= warning() / 2 ? std::min(reporting.size(), kAskedStacks) : 0);
  for (const int rank : reporting) {
    if (!reports.PresentStack(rank) && !reports[rank].stack_asked_at) reports.WantStack(rank, now);
  }
  return std::nullopt;
}

bool StallWatch::IsReadyToWarn(const HoldUp& hold_up, Time now) const {
  return hold_up.hung >= config_.stall_warning &&
         (hold_up.behind.empty() || !roster_.reports.AwaitsStack(hold_up.behind[0], now));
}

void StallWatch::Warn(const HoldUp& hold_up, Time now) {
  warned_of_ = hold_up.behind;
  const Error stall = Explain(hold_up, warning(), roster_, now);
  auto message = NewMessage();
  proto::Encode(stall, *message->mutable_warning()->mutable_stall());
  if (!hold_up.waiting.empty())
    message->mutable_warning()->set_first_waiting_rank(hold_up.waiting[0]);
  roster_.ReportWarning(stall);
  roster_.history.OnHang(stall, roster_);
  for (const int rank : hold_up.waiting) roster_.Send(rank, message);
}

}  // namespace gradcoord::server
