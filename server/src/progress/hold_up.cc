#include "progress/hold_up.h"

#include <algorithm>
#include <chrono>
#include <map>
#include <set>
#include <utility>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "gradcoord/core/limits.h"
#include "gradcoord/core/ranks_by_claim.h"
#include "gradcoord/core/text.h"

namespace gradcoord::server {
namespace {

// Longer than a report can be out of date.
constexpr Time kOutOfDate = std::chrono::seconds(2);
constexpr size_t kToldFrames = 6;
constexpr size_t kCallBytes = 128;

const Group* RoundOf(int rank, const Roster& roster) {
  const Peer& peer = roster[rank];
  return peer.waiting && peer.last_group->blocked() ? peer.last_group : nullptr;
}

const v1::EngineWait* EngineWaitOf(int rank, const Roster& roster, Time now) {
  const bool may_wait = roster[rank].state == Peer::State::kPresent && !roster[rank].waiting;
  return may_wait ? roster.reports.WaitOf(rank, now) : nullptr;
}

Time EngineAge(int rank, const Roster& roster, Time now) {
  return now - roster.reports[rank].waiting_since;
}

bool IsIn(const v1::EngineWait& wait, int rank) {
  return wait.ranks().empty() || std::ranges::count(wait.ranks(), rank) > 0;
}

// Whether the rank has entered the collective, if its report tells.
std::optional<bool> HasEntered(int rank, const v1::EngineWait& wait, const Roster& roster) {
  const std::optional<v1::Progress>& progress = roster.reports[rank].progress;
  if (!progress || wait.number() == 0) return std::nullopt;
  const auto found = progress->entered().find(wait.group());
  if (found == progress->entered().end()) return std::nullopt;
  return found->second >= wait.number();
}

std::string NameCall(const v1::EngineWait& wait) {
  return wait.call().empty() ? "the engine" : "the engine's " + Printable(wait.call(), kCallBytes);
}

std::string Verb(const std::vector<int>& ranks, const char* one, const char* many) {
  return ranks.size() == 1 ? one : many;
}

// A search from some waits to all that they depend on. Each group is looked at once.
class Walk {
 public:
  Walk(const Roster& roster, Time age, Time now)
      : roster_(roster), age_(age), now_(now), seen_(roster.size()) {}

  void FromRound(const Group& group) {
    if (!rounds_.insert(&group).second) return;
    for (const int rank : group.members().MissingRanks()) Reach(rank);
  }

  void FromEngine(const v1::EngineWait& wait) {
    const int first = wait.ranks().empty() ? -1 : wait.ranks(0);
    if (!collectives_.emplace(wait.group(), first).second) return;
    const auto reach = [&](int rank) {
      if (rank < 0 || rank >= roster_.size()) return;
      // The root of a broadcast may be through it while others wait for the last to come.
      const bool is_through = HasEntered(rank, wait, roster_).value_or(false) &&
                              !RoundOf(rank, roster_) && !EngineWaitOf(rank, roster_, now_);
      is_through ? through_.push_back(rank) : Reach(rank);
    };
    for (int rank = 0; first < 0 && rank < roster_.size(); ++rank) reach(rank);
    for (const int rank : wait.ranks()) reach(rank);
  }

  void Conclude(HoldUp& hold_up) {
    Time shortest_wait = age_;
    while (!queue_.empty()) {
      const int rank = queue_.back();
      queue_.pop_back();
      const Group* round = RoundOf(rank, roster_);
      const v1::EngineWait* wait = EngineWaitOf(rank, roster_, now_);
      if (round != nullptr) FromRound(*round);
      if (wait != nullptr) FromEngine(*wait);
      const Time waited = round  ? std::min(round->age(now_), now_ - roster_.reports[rank].round_at)
                          : wait ? EngineAge(rank, roster_, now_)
                                 : Time::zero();
      // A rank that only just began to wait has been busy, so it is behind too. One that reports
      // nothing may be going from one short round to the next.
      const bool is_new =
          2 * waited < age_ && (waited < kOutOfDate || !roster_.reports[rank].progress);
      if ((!round && !wait) || is_new) behind_.push_back(rank);
      if (round || wait) shortest_wait = std::min(shortest_wait, waited);
    }
    hold_up.is_indirect = rounds_.size() + collectives_.size() > 1;
    hold_up.behind = Ascending(behind_.empty() ? through_ : behind_);
    hold_up.hung = hold_up.behind.empty() ? shortest_wait : Time::zero();
    const auto hung = [&](int rank) {
      // One that has left the job may still be on its way to the engine.
      const bool is_known = roster_[rank].state == Peer::State::kPresent || hold_up.round;
      return is_known ? std::min(roster_.reports.Stillness(rank, now_), age_) : Time::zero();
    };
    for (const int rank : hold_up.behind) hold_up.hung = std::max(hold_up.hung, hung(rank));
    std::erase_if(hold_up.behind, [&](int rank) { return 2 * hung(rank) < hold_up.hung; });
  }

 private:
  void Reach(int rank) {
    if (!seen_[rank]) queue_.push_back(rank);
    seen_[rank] = true;
  }

  const Roster& roster_;
  const Time age_;
  const Time now_;
  std::vector<bool> seen_;
  std::set<const Group*> rounds_;
  std::set<std::pair<std::string, int>> collectives_;
  std::vector<int> queue_, behind_, through_;
};

// A sentence on where a rank that is behind is.
std::string Locate(int rank, const Roster& roster, Time now) {
  const Reports::Report& report = roster.reports[rank];
  if (!report.progress) {
    return roster.LastSeen(rank) +
           " Its heartbeats continue, so take a stack trace of its training thread.";
  }
  std::string text = "Rank " + std::to_string(rank);
  const Time still = roster.reports.Stillness(rank, now);
  text += still < std::chrono::milliseconds(500) ? " is still working"
                                                 : " has not moved for " + FormatDuration(still);
  text += roster.reports.Where(rank);
  if (const std::string* stack = roster.reports.PresentStack(rank); stack && !stack->empty()) {
    std::vector<std::string> frames = absl::StrSplit(*stack, '\n');
    // The innermost, and then those of the program's own files, which have whole paths.
    const auto rest = frames.begin() + std::min<ptrdiff_t>(std::ssize(frames), kToldFrames / 2);
    std::stable_partition(rest, frames.end(),
                          [](const std::string& frame) { return frame.starts_with("File \"/"); });
    frames.resize(std::min(frames.size(), kToldFrames));
    text += ", at " + Printable(absl::StrJoin(frames, " < "), limits::kReasonBytes);
  }
  return text + ". " + roster.LastSeen(rank);
}

// Of ranks that wait for each other: who is in what, with the odd ones first.
Error TellApart(ErrorKind kind, const std::vector<int>& ranks, const Roster& roster, Time now) {
  RanksByClaim claims;
  for (const int rank : ranks) {
    if (const Group* round = RoundOf(rank, roster)) claims.Add(round->NameOpenRound(), rank);
    if (const v1::EngineWait* wait = EngineWaitOf(rank, roster, now)) {
      const std::string place = "collective " + std::to_string(wait->number()) + " of its group";
      claims.Add(NameCall(*wait) +
                     (wait->number() == 0 ? "" : " (" + place + " " + Quote(wait->group()) + ")"),
                 rank);
    }
  }
  const std::vector<RanksByClaim::Entry> sorted = claims.Sorted();
  const std::string job = "job " + Quote(roster.job());
  if (sorted.size() < 2) {
    return {kind, job + " hangs: " + FormatRanks(ranks) + Verb(ranks, " waits in ", " wait in ") +
                      (sorted.empty() ? "the engine" : sorted[0].claim) +
                      ", and no rank is behind. Check the network and the GPUs; if the call is "
                      "only slow, raise the coordinator's --stall-timeout."};
  }
  const auto phrase = [&](const RanksByClaim::Entry& entry) {
    return roster.Name(entry.ranks) + Verb(entry.ranks, " waits in ", " wait in ") + entry.claim;
  };
  return {kind,
          "ranks of " + job +
              " wait for each other in different calls: " + RanksByClaim::Tell(sorted, phrase) +
              ". Every rank must run the same collectives in the same order; look for a branch "
              "that only some take, such as one around a module that FSDP2 shards apart.",
          RanksByClaim::AtFault(sorted)};
}

std::vector<int> AllThatWait(const Roster& roster, Time now) {
  std::vector<int> ranks;
  for (int rank = 0; rank < roster.size(); ++rank) {
    if (RoundOf(rank, roster) || EngineWaitOf(rank, roster, now)) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace

HoldUp FollowRound(const Group& blocked, const Roster& roster, Time now) {
  HoldUp hold_up{&blocked, blocked.members().WaitingRanks()};
  hold_up.age = blocked.age(now);
  Walk walk(roster, hold_up.age, now);
  walk.FromRound(blocked);
  walk.Conclude(hold_up);
  return hold_up;
}

std::optional<HoldUp> FollowEngine(const Roster& roster, Time least, Time now) {
  HoldUp hold_up;
  for (int rank = 0; roster.reports.any_waiting() && rank < roster.size(); ++rank) {
    if (EngineWaitOf(rank, roster, now) == nullptr) continue;
    hold_up.waiting.push_back(rank);
    hold_up.age = std::max(hold_up.age, EngineAge(rank, roster, now));
  }
  if (hold_up.waiting.empty() || hold_up.age < least) return std::nullopt;
  std::erase_if(hold_up.waiting,
                [&](int rank) { return 2 * EngineAge(rank, roster, now) < hold_up.age; });
  Walk walk(roster, hold_up.age, now);
  bool between_steps = true;
  for (const int rank : hold_up.waiting) {
    const v1::EngineWait& wait = *EngineWaitOf(rank, roster, now);
    between_steps = between_steps && wait.between_steps();
    walk.FromEngine(wait);
  }
  walk.Conclude(hold_up);
  const auto is_between_steps = [&](int rank) {
    const std::optional<v1::Progress>& progress = roster.reports[rank].progress;
    return !progress || progress->phase() == v1::PHASE_OTHER;
  };
  if (between_steps && !hold_up.behind.empty() &&
      std::ranges::all_of(hold_up.behind, is_between_steps)) {
    hold_up.hung = Time::zero();
  }
  return hold_up;
}

Error Explain(const HoldUp& hold_up, Time warning, const Roster& roster, Time now) {
  const std::vector<int>& behind = hold_up.behind;
  if (behind.empty()) return TellApart(ErrorKind::kStall, AllThatWait(roster, now), roster, now);
  std::string message = hold_up.round != nullptr ? hold_up.round->NameOpenRound() + " has"
                                                 : "in job " + Quote(roster.job()) + ", " +
                                                       FormatRanks(hold_up.waiting) +
                                                       Verb(hold_up.waiting, " has", " have");
  message += " waited " + FormatDuration(hold_up.age);
  if (hold_up.round == nullptr) {
    message += " in " + NameCall(*EngineWaitOf(hold_up.waiting[0], roster, now));
  }
  const auto idle = std::ranges::find_if(behind, [&](int rank) { return !roster[rank].waiting; });
  const int told = idle == behind.end() ? behind[0] : *idle;
  message += " for " + roster.Name(behind) +
             (hold_up.is_indirect ? ", through ranks that wait in other groups. " : ". ") +
             Locate(told, roster, now);
  if (2 * hold_up.hung < hold_up.age && hold_up.hung < warning) {
    message += " That is no hang, so the wait may last until the coordinator's --busy-timeout.";
  } else if (roster.reports[told].progress) {
    message +=
        " If it is only slow, have it report the phase \"evaluation\", \"compilation\" or "
        "\"checkpoint\", or raise the coordinator's --stall-timeout.";
  } else {
    message += " If it is only slow, raise the coordinator's --stall-timeout.";
  }
  return {ErrorKind::kStall, std::move(message), behind};
}

std::optional<Error> FindCrossedWaits(const Roster& roster, Time now) {
  if (!roster.reports.any_waiting()) return std::nullopt;
  std::map<std::pair<std::string, uint64_t>, const v1::EngineWait*> places;
  std::map<const Group*, std::vector<int>> in_rounds;
  for (int rank = 0; rank < roster.size(); ++rank) {
    const Group* round = RoundOf(rank, roster);
    if (round != nullptr && round->age(now) >= kOutOfDate) in_rounds[round].push_back(rank);
  }
  for (int rank = 0; rank < roster.size(); ++rank) {
    const v1::EngineWait* wait = EngineWaitOf(rank, roster, now);
    if (!wait || wait->number() == 0 || EngineAge(rank, roster, now) < kOutOfDate) continue;
    const auto [first, is_new] = places.try_emplace({wait->group(), wait->number()}, wait);
    bool is_crossed = first->second->call() != wait->call() && IsIn(*first->second, rank);
    for (auto each = in_rounds.begin(); is_new && each != in_rounds.end(); ++each) {
      is_crossed |= each->first->Has(rank) && std::ranges::any_of(each->second, [&](int other) {
                      return !HasEntered(other, *wait, roster).value_or(true) && IsIn(*wait, other);
                    });
    }
    if (is_crossed) return TellApart(ErrorKind::kOrder, AllThatWait(roster, now), roster, now);
  }
  return std::nullopt;
}

std::optional<Error> ExplainEngineTimeout(std::span<const int> timed_out,
                                          std::span<const int> suspects, const Roster& roster,
                                          Time now) {
  std::vector<int> behind;
  Time longest{};
  const auto still = [&](int rank) { return now - roster.reports[rank].still_since; };
  for (const int rank : suspects) {
    // The same timeout may have just ended a long wait of its own.
    const Reports::Report& report = roster.reports[rank];
    const bool waits = roster[rank].waiting || EngineWaitOf(rank, roster, now) != nullptr ||
                       now - report.waiting_until < report.waiting_until - report.waiting_since;
    if (waits || roster[rank].state != Peer::State::kPresent) continue;
    behind.push_back(rank);
    longest = std::max(longest, still(rank));
  }
  // Those whose waits were not seen have just moved.
  std::erase_if(behind, [&](int rank) { return 2 * still(rank) < longest; });
  if (behind.empty()) return std::nullopt;
  return Error{ErrorKind::kStall,
               "in job " + Quote(roster.job()) + ", the engine timed out on " +
                   FormatRanks(timed_out) + " while it waited for " + roster.Name(behind) + ". " +
                   Locate(behind[0], roster, now),
               behind};
}

}  // namespace gradcoord::server
