// A job's members: a map of all ranks, and a table that puts those in trouble first.

#include <algorithm>
#include <array>
#include <tuple>

#include "gradcoord/core/text.h"
#include "page/sections.h"

namespace gradcoord::observe {
namespace {

using Member = v1::MemberStatus;

constexpr size_t kRows = 32;
constexpr int kCells = 1024;

// What a rank is doing, most notable first.
enum Mood { kLost, kDisconnected, kAwaited, kAbsent, kJoining, kLeft, kWorking, kWaiting, kMoods };
constexpr std::array<const char*, kMoods> kWords = {
    "lost", "disconnected", "waited on", "not joined", "joining", "left", "working", "waiting"};
constexpr std::array<const char*, kMoods> kClasses = {"bad",  "bad",  "watch", "none",
                                                      "calm", "none", "good",  "calm"};

// In any healthy step, some ranks are waited on for a moment.
constexpr std::chrono::seconds kNotableWait(1);

Mood MoodOf(const Member& member, const JobView& job) {
  switch (member.state()) {
    case Member::STATE_LOST:
      return kLost;
    case Member::STATE_DISCONNECTED:
      return kDisconnected;
    case Member::STATE_JOINING:
      return kJoining;
    case Member::STATE_LEFT:
      return kLeft;
    default:
      if (job.wait >= kNotableWait && job.awaited.contains(member.rank())) return kAwaited;
      return member.state() == Member::STATE_WAITING ? kWaiting : kWorking;
  }
}

// A cell for each rank. In a large job it stands for several, and shows the most notable.
Html RankMap(const JobView& job, const Query& query) {
  const int size = job.status.world_size();
  if (job.status.truncated())
    return Html("<p class='empty'>This job is too large to list in full.</p>");
  if (size <= 0) return {};
  std::vector<Mood> moods(size, kAbsent);
  for (const Member& member : job.status.members()) {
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
    if (*notable <= kAwaited) {
      cells.Add("<a class='{}' title='rank {}: {}' href='{}#members'></a>", kClasses[*notable],
                rank, kWords[*notable], Link({query.job, rank}));
    } else {
      cells.Add("<i class='{}' title='rank {}'></i>", kClasses[*notable], rank);
    }
  }
  return Html("<div class='notes'>{}</div>{}", legend,
              size > 8 ? Html("<div class='map'>{}</div>", cells) : Html{});
}

struct Entry {
  const Member* member;
  Mood mood;
  bool ranked;
};

Html MemberRow(const Entry& entry) {
  const Member& member = *entry.member;
  std::string round;
  if (member.last_sequence() != 0) {
    round = member.last_call() + " " + Grouped(member.last_sequence());
    if (!member.last_group().empty()) round += " of " + member.last_group();
  }
  const bool gone = entry.mood == kLost || entry.mood == kLeft;
  return Html(
      "<tr><td class='number'>{}</td><td><span class='dot {}'>{}</span></td>"
      "<td class='name'>{}</td><td class='number wide'>{}</td><td class='number'>{}</td>"
      "<td class='name wide'>{}</td></tr>",
      entry.ranked ? std::to_string(member.rank()) : "none", kClasses[entry.mood],
      kWords[entry.mood], member.host(), member.pid(),
      gone ? "" : Lasting(std::chrono::milliseconds(member.silent_ms())), round);
}

}  // namespace

Html MembersSection(const JobView& job, const Query& query) {
  const v1::JobStatus& status = job.status;
  const std::optional<int> rank = ParseInt(query.search);
  std::vector<Entry> entries;
  for (const Member& member : status.members()) {
    if (rank ? member.rank() == *rank : Matches(query, member.host())) {
      entries.push_back({&member, MoodOf(member, job), true});
    }
  }
  for (const Member& member : status.unranked()) {
    if (!rank && Matches(query, member.host())) {
      entries.push_back({&member,
                         member.state() == Member::STATE_DISCONNECTED ? kDisconnected : kJoining,
                         false});
    }
  }
  // Healthy ranks keep their places from one refresh to the next.
  std::ranges::stable_sort(entries, {}, [](const Entry& entry) {
    return std::tuple(std::min(entry.mood, kAbsent), !entry.ranked);
  });

  const Html headings(
      "<th class='number'>Rank</th><th>State</th><th>Host</th><th class='number wide'>Process</th>"
      "<th class='number'>Silent for</th><th class='wide'>Last round</th>");
  const auto row = [&](size_t i) { return MemberRow(entries[i]); };
  const bool searchable = !query.search.empty() || entries.size() > kRows;
  return Html(
      "<section id='members'><div class='heading'><h2>Members</h2>{}</div>"
      "<div class='card'>{}{}</div></section>",
      searchable ? SearchBox(query, "Find a rank or host") : Html{}, RankMap(job, query),
      PagedTable(query, headings, entries.size(), kRows, row));
}

}  // namespace gradcoord::observe
