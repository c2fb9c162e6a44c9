#include "page/work.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "gradcoord/core/text.h"
#include "gradcoord/proto/describe.h"
#include "page/sections.h"

namespace gradcoord::observe {
namespace {

using Member = v1::MemberStatus;

// A phase may take well under a millisecond.
std::string Finely(Time time) {
  constexpr std::chrono::milliseconds kFine(10);
  return time < kFine ? fmt::format("{:.1f} ms", Seconds(time) * 1000) : Lasting(time);
}

std::vector<v1::Phase> PhasesInUse(const v1::JobStatus& job) {
  std::vector<v1::Phase> phases;
  for (const v1::Phase phase : kWorkPhases) {
    const auto is_in = [&](const Member& member) { return WorkOf(member, phase) > Time::zero(); };
    if (std::ranges::any_of(job.members(), is_in)) phases.push_back(phase);
  }
  return phases;
}

Html PhaseKey(v1::Phase phase) {
  return Html("<span class='key phase {}'>{}</span>", proto::PhaseWord(phase),
              proto::PhaseWord(phase));
}

}  // namespace

Html WorkBar(const Member& member, Time longest) {
  if (member.work_us().empty()) return {};
  const auto x = [&](Time time) {
    return std::lround(1000 * Seconds(time) / Seconds(std::max(longest, Time(1))));
  };
  Html parts;
  Time start{};
  for (const v1::Phase phase : kWorkPhases) {
    const Time time = WorkOf(member, phase);
    if (const auto width = x(start + time) - x(start); width > 0) {
      parts.Add("<rect class='{}' x='{}' width='{}' height='1'><title>{}: {}</title></rect>",
                proto::PhaseWord(phase), x(start), width, proto::PhaseWord(phase), Finely(time));
    }
    start += time;
  }
  return Html("{}<svg class='bar wide' viewBox='0 0 1000 1' preserveAspectRatio='none'>{}</svg>",
              Finely(WorkOf(member)), parts);
}

Html WorkLegend(const v1::JobStatus& job) {
  Html keys;
  for (const v1::Phase phase : PhasesInUse(job)) keys.Add("{}", PhaseKey(phase));
  return keys.empty() ? keys : Html("<span class='notes legend wide'>{}</span>", keys);
}

Html WorkTable(const v1::JobStatus& job) {
  const Paces paces = PacesOf(job);
  if (paces.slowest == nullptr) return {};
  const std::vector<v1::Phase> phases = PhasesInUse(job);
  Html headings("<th></th>");
  for (const v1::Phase phase : phases) headings.Add("<th class='number'>{}</th>", PhaseKey(phase));
  headings.Add("<th class='number'>Work a step</th>");
  const Time longest = std::max(WorkOf(*paces.slowest), WorkOf(*paces.median));
  const auto row = [&](const std::string& name, const Member& member) {
    Html cells;
    for (const v1::Phase phase : phases) {
      cells.Add("<td class='number'>{}</td>", Finely(WorkOf(member, phase)));
    }
    return Html("<tr><td class='name'>{}</td>{}<td class='number'>{}</td></tr>", name, cells,
                WorkBar(member, longest));
  };
  return Table(headings, Html("{}{}",
                              row(proto::NameRank(paces.slowest->rank(), paces.slowest->host(), 0),
                                  *paces.slowest),
                              row("the median rank", *paces.median)));
}

}  // namespace gradcoord::observe
