// A job's members: a map of all ranks, and a table that puts those in trouble first.

#include <algorithm>
#include <array>
#include <ranges>
#include <tuple>

#include "gradcoord/core/text.h"
#include "gradcoord/proto/describe.h"
#include "page/sections.h"
#include "page/work.h"

namespace gradcoord::observe {
namespace {

using Member = v1::MemberStatus;

constexpr size_t kRows = 32;
constexpr int kCells = 1024;
constexpr size_t kShownHosts = 16;
// A phase is known as of the last heartbeat, so a shorter time may be far from true.
constexpr std::chrono::seconds kLongPhase(2);

// What a rank is doing, most notable first.
enum Mood {
  kHung,
  kLost,
  kDisconnected,
  kAwaited,
  kSlow,
  kDrained,
  kAbsent,
  kJoining,
  kLeft,
  kWorking,
  kWaiting,
  kMoods
};
constexpr std::array<const char*, kMoods> kWords = {"hung", "lost",    "disconnected", "waited on",
                                                    "slow", "drained", "not joined",   "joining",
                                                    "left", "working", "waiting"};
constexpr std::array<const char*, kMoods> kClasses = {
    "bad", "bad", "bad", "watch", "watch", "none", "none", "calm", "none", "good", "calm"};

Mood MoodOf(const Member& member, const v1::JobStatus& job) {
  if (member.state() == Member::STATE_LOST) return kLost;
  if (member.state() == Member::STATE_DISCONNECTED) return kDisconnected;
  if (member.state() == Member::STATE_LEFT) return kLeft;
  if (member.state() == Member::STATE_JOINING) return member.drained() ? kDrained : kJoining;
  const auto is_among = [&](const auto& ranks) {
    return std::ranges::binary_search(Span(ranks), member.rank());
  };
  if (job.failure().kind() == v1::ERROR_KIND_STALL && is_among(job.failure().ranks())) return kHung;
  if (is_among(job.hold_up().behind())) return job.hold_up().is_hang() ? kHung : kAwaited;
  if (member.drained()) return kDrained;
  if (job.has_straggler() && job.straggler().rank() == member.rank()) return kSlow;
  const bool waits = member.state() == Member::STATE_WAITING || member.phase() == v1::PHASE_ENGINE;
  return waits ? kWaiting : kWorking;
}

// A cell for each rank. In a large job it stands for several, and shows the most notable.
Html RankMap(const v1::JobStatus& job, const Query& query) {
  const int size = job.world_size();
  if (job.truncated()) return Html("<p class='empty'>This job is too large to list in full.</p>");
  if (size <= 0) return {};
  std::vector<Mood> moods(size, kAbsent);
  for (const Member& member : job.members()) {
    if (member.rank() >= 0 && member.rank() < size) moods[member.rank()] = MoodOf(member, job);
  }
  Html legend;
  for (int mood = 0; mood < kMoods; ++mood) {
    if (const auto count = std::ranges::count(moods, mood)) {
      legend.Add("<span class='dot {}'>{} {}</span>", kClasses[mood], Grouped(count), kWords[mood]);
    }
  }
  const int per_cell = (size + kCells - 1) / kCells;
  if (per_cell > 1) legend.Add("<span>{} ranks to a cell</span>", per_cell);
  Html cells;
  for (int first = 0; first < size; first += per_cell) {
    const auto notable =
        std::min_element(moods.begin() + first, moods.begin() + std::min(size, first + per_cell));
    const std::string rank = std::to_string(notable - moods.begin());
    if (*notable <= kDrained) {
      cells.Add("<a class='{}' title='rank {}: {}' href='{}#members'></a>", kClasses[*notable],
                rank, kWords[*notable], Link({query.job, rank}));
    } else {
      cells.Add("<i class='{}' title='rank {}'></i>", kClasses[*notable], rank);
    }
  }
  return Html("<div class='notes'>{}{}</div>{}", legend, WorkLegend(job),
              size > 8 ? Html("<div class='map'>{}</div>", cells) : Html{});
}

struct Entry {
  const Member* member;
  Mood mood;
  bool ranked;
};

// With `longest`, the longest work of any rank, it has the cells of a job whose ranks report.
Html MemberRow(const Entry& entry, std::optional<Time> longest) {
  const Member& member = *entry.member;
  std::string round;
  if (member.last_sequence() != 0) {
    round = member.last_call() + " " + Grouped(member.last_sequence());
    if (!member.last_group().empty()) round += " of " + member.last_group();
  }
  Html progress;
  if (longest) {
    std::string phase = proto::PhaseWord(member.phase());
    const Time lasted = Milliseconds(member.phase_ms());
    if (lasted >= kLongPhase) phase += ", " + Lasting(lasted);
    progress.Add(
        "<td class='number wide'>{}</td><td class='phase'>{}</td><td class='number wide'>{}</td>",
        Reports(member) && member.has_step() ? Grouped(member.step()) : "",
        Reports(member) ? phase : "", WorkBar(member, *longest));
  }
  const bool gone = entry.mood == kLost || entry.mood == kLeft;
  return Html(
      "<tr><td class='number'>{}</td><td><span class='dot {}'>{}</span></td>"
      "<td class='name'>{}</td><td class='number wide'>{}</td>{}<td class='number wide'>{}</td>"
      "<td class='name wide'>{}</td></tr>",
      entry.ranked ? std::to_string(member.rank()) : "none", kClasses[entry.mood],
      kWords[entry.mood], member.host(), member.pid(), progress,
      gone ? "" : Lasting(Milliseconds(member.silent_ms())), round);
}

Html DrainedHosts(const v1::JobStatus& job) {
  if (job.drained_hosts().empty()) return {};
  Html hosts;
  for (const std::string& host : job.drained_hosts() | std::views::take(kShownHosts)) {
    hosts.Add("<b class='name'>{}</b>", host);
  }
  if (const int more = job.drained_hosts_size() - static_cast<int>(kShownHosts); more > 0) {
    hosts.Add("<span>and {} more</span>", more);
  }
  return Html("<div class='notes'><span>Drained hosts, which get no rank:</span>{}</div>", hosts);
}

}  // namespace

Html MembersSection(const v1::JobStatus& job, const Query& query) {
  const std::optional<int> rank = ParseInt(query.search);
  std::vector<Entry> entries;
  std::optional<Time> longest;
  for (const Member& member : job.members()) {
    if (member.phase() != v1::PHASE_UNSPECIFIED)
      longest = std::max(longest.value_or(Time()), WorkOf(member));
    if (rank ? member.rank() == *rank : Matches(query, member.host())) {
      entries.push_back({&member, MoodOf(member, job), true});
    }
  }
  for (const Member& member : job.unranked()) {
    if (!rank && Matches(query, member.host())) {
      const Mood mood = member.state() == Member::STATE_DISCONNECTED ? kDisconnected
                        : member.drained()                           ? kDrained
                                                                     : kJoining;
      entries.push_back({&member, mood, false});
    }
  }
  // Healthy ranks keep their places from one refresh to the next.
  std::ranges::stable_sort(entries, {}, [](const Entry& entry) {
    return std::tuple(std::min(entry.mood, kAbsent), !entry.ranked);
  });

  const Html headings(
      "<th class='number'>Rank</th><th>State</th><th>Host</th><th class='number wide'>Process</th>"
      "{}<th class='number wide'>Silent for</th><th class='wide'>Last round</th>",
      longest ? Html("<th class='number wide'>Step</th><th>Phase</th>"
                     "<th class='number wide'>Work a step</th>")
              : Html{});
  const auto row = [&](size_t i) { return MemberRow(entries[i], longest); };
  const bool searchable = !query.search.empty() || entries.size() > kRows;
  return Html(
      "<section id='members'><div class='heading'><h2>Members</h2>{}</div>"
      "{}<div class='card'>{}{}</div></section>",
      searchable ? SearchBox(query, "Find a rank or host") : Html{}, DrainedHosts(job),
      RankMap(job, query), PagedTable(query, headings, entries.size(), kRows, row));
}

}  // namespace gradcoord::observe
