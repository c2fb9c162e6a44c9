#include "page/sections.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "gradcoord/core/text.h"

namespace gradcoord::observe {
namespace {

using Level = Health::Level;

constexpr std::chrono::seconds kLongWait(10);
constexpr std::chrono::seconds kStall(60);
constexpr std::chrono::minutes kIdle(10);
constexpr size_t kShownIncidents = 16;

Time Since(WallTime time, WallTime now) { return std::chrono::duration_cast<Time>(now - time); }

// Where on the page the table is that a query searches.
const char* Anchor(const Query& query) { return query.job.empty() ? "#jobs" : "#members"; }

}  // namespace

Health HealthOf(const JobView& job, WallTime now) {
  const v1::JobStatus& status = *job.status;
  if (status.state() == v1::JobStatus::STATE_FAILED) {
    return {Level::kBad, "failed", status.failure().message()};
  }
  if (status.state() != v1::JobStatus::STATE_RUNNING) {
    const std::string& what = status.waiting_for();
    return {Level::kWatch, StateWord(status.state()),
            "Waiting for " + (what.empty() ? "its ranks to join" : what) + "."};
  }
  for (const v1::GroupStatus& group : status.groups()) {
    if (group.has_failure()) return {Level::kBad, "failed", group.failure().message()};
  }
  if (job.wait() >= kLongWait) {
    const auto missing = Span(job.longest_wait->open_round().missing_ranks());
    const bool stalled = job.wait() >= kStall;
    return {stalled ? Level::kBad : Level::kWatch, stalled ? "stalled" : "waiting",
            "Waiting " + Lasting(job.wait()) + " for " + NameRanks(status, missing) + "."};
  }
  // When every rank hangs in the engine, no round is open.
  if (const Time idle = Since(job.tally.last_round, now); idle >= kIdle) {
    return {Level::kWatch, "idle", "No round has ended for " + Lasting(idle) + "."};
  }
  if (job.tally.step && !job.tally.step->finite) {
    return {Level::kWatch, "not finite", "The last step met a NaN or an infinity."};
  }
  return {Level::kGood, "running", ""};
}

Html Badge(const Health& health) {
  return Html("<span class='badge {}'>{}</span>",
              health.level == Level::kBad     ? "bad"
              : health.level == Level::kWatch ? "watch"
                                              : "good",
              health.word);
}

std::string NameRanks(const v1::JobStatus& job, std::span<const int> ascending) {
  if (ascending.empty()) return "no rank";
  std::string text = FormatRanks(ascending);
  if (ascending.size() > 1) return text;
  const auto member = std::ranges::find(job.members(), ascending[0], &v1::MemberStatus::rank);
  if (member != job.members().end() && !member->host().empty()) text += " (" + member->host() + ")";
  return text;
}

std::string Ago(WallTime time, WallTime now) {
  const auto age = std::chrono::floor<std::chrono::seconds>(now - time);
  return age.count() < 1 ? "just now" : Lasting(age) + " ago";
}

Rows PageOf(size_t total, size_t per_page, const Query& query) {
  const size_t begin = query.from < total ? query.from : 0;
  Rows rows{begin, std::min(total, begin + per_page)};
  if (rows.end - rows.begin == total) return rows;
  const auto link = [&](size_t from, std::string_view text) {
    return Html("<a href='{}{}'>{}</a>",
                Link({{"job", query.job}, {"q", query.search}, {"from", std::to_string(from)}}),
                Anchor(query), text);
  };
  rows.pager.Add("<nav class='pager'><span>{} to {} of {}</span>{}{}</nav>", Grouped(begin + 1),
                 Grouped(rows.end), Grouped(total),
                 begin > 0 ? link(begin - std::min(begin, per_page), "Previous") : Html{},
                 rows.end < total ? link(rows.end, "Next") : Html{});
  return rows;
}

Html SearchBox(const Query& query, std::string_view hint) {
  Html job;
  if (!query.job.empty()) job.Add("<input type='hidden' name='job' value='{}'>", query.job);
  return Html(
      "<form action='{}'>{}<input type='search' name='q' value='{}' placeholder='{}' "
      "aria-label='{}'></form>",
      Anchor(query), job, query.search, hint, hint);
}

bool Matches(const Query& query, std::string_view text) {
  return absl::AsciiStrToLower(std::string{text}).find(absl::AsciiStrToLower(query.search)) !=
         std::string::npos;
}

Html IncidentsSection(std::vector<Incident> incidents, WallTime now, bool name_jobs) {
  std::ranges::stable_sort(incidents, {}, &Incident::at);
  std::ranges::reverse(incidents);
  if (incidents.size() > kShownIncidents) incidents.resize(kShownIncidents);
  Html items;
  for (const Incident& incident : incidents) {
    Html notes;
    const std::string& job = incident.words->job;
    if (name_jobs && !job.empty()) {
      notes.Add("<a class='name' href='{}'>{}</a>", Link({{"job", job}}), job);
    }
    notes.Add("<span>{}</span>", Ago(incident.at, now));
    if (incident.times > 1) notes.Add("<span>{} times</span>", Grouped(incident.times));
    items.Add("<li><div class='notes'><b class='{}'>{}</b>{}</div><p class='name'>{}</p></li>",
              incident.warning ? "watch" : "bad", incident.title, notes, incident.words->message);
  }
  return Html("<section id='errors'><h2>Recent errors</h2>{}</section>",
              items.empty() ? Html("<p class='card empty'>None.</p>")
                            : Html("<ul class='card incidents'>{}</ul>", items));
}

}  // namespace gradcoord::observe
