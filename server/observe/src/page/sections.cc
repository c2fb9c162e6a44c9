#include "page/sections.h"

#include <algorithm>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "gradcoord/core/text.h"

namespace gradcoord::observe {
namespace {

using Level = Health::Level;

constexpr std::chrono::seconds kLongWait(10);
constexpr std::chrono::seconds kStall(60);
constexpr std::chrono::minutes kIdle(10);

// Where on the page the table is that a query searches.
const char* Anchor(const Query& query) { return query.job.empty() ? "#jobs" : "#members"; }

std::string PercentEncoded(std::string_view text) {
  std::string out;
  for (const unsigned char c : text) {
    const bool plain = absl::ascii_isalnum(c) || c == '-' || c == '_' || c == '.';
    out += plain ? fmt::format("{:c}", c) : fmt::format("%{:02X}", c);
  }
  return out;
}

}  // namespace

std::string Link(const Query& query) {
  std::vector<std::string> parts;
  if (!query.job.empty()) parts.push_back("job=" + PercentEncoded(query.job));
  if (!query.search.empty()) parts.push_back("q=" + PercentEncoded(query.search));
  if (query.from != 0) parts.push_back("from=" + std::to_string(query.from));
  return "?" + absl::StrJoin(parts, "&");
}

const char* Health::tone() const {
  if (level == Level::kGood) return "good";
  return level == Level::kBad ? "bad" : "watch";
}

Health HealthOf(const JobView& job, WallTime now) {
  const v1::JobStatus& status = job.status;
  if (status.state() == v1::JobStatus::STATE_FAILED) {
    return {Level::kBad, "failed", status.failure().message()};
  }
  if (status.state() != v1::JobStatus::STATE_RUNNING) {
    const std::string& what = status.waiting_for();
    return {Level::kWatch, WordOf(status.state()),
            "Waiting for " + (what.empty() ? "its ranks to join" : what) + "."};
  }
  for (const v1::GroupStatus& group : status.groups()) {
    if (group.has_failure()) return {Level::kBad, "failed", group.failure().message()};
  }
  if (job.wait >= kLongWait) {
    const auto missing = Span(job.oldest->missing_ranks());
    const bool stalled = job.wait >= kStall;
    return {stalled ? Level::kBad : Level::kWatch, stalled ? "stalled" : "waiting",
            "Waiting " + Lasting(job.wait) + " for " + NameRanks(status, missing) + "."};
  }
  // When every rank hangs in the engine, no round is open.
  if (const auto idle = std::chrono::floor<Time>(now - job.log.last_round); idle >= kIdle) {
    return {Level::kWatch, "idle", "No round has ended for " + Lasting(idle) + "."};
  }
  if (job.log.step && !job.log.step->finite) {
    return {Level::kWatch, "not finite", "The last step met a NaN or an infinity."};
  }
  return {Level::kGood, "running", ""};
}

Html Badge(const Health& health) {
  return Html("<span class='badge {}'>{}</span>", health.tone(), health.word);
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

Html Table(const Html& headings, const Html& rows) {
  return Html("<div class='scroll'><table><tr>{}</tr>{}</table></div>", headings, rows);
}

Html PagedTable(const Query& query, const Html& headings, size_t total, size_t per_page,
                const std::function<Html(size_t index)>& row) {
  if (total == 0)
    return Html("<p class='empty'>{}</p>", query.search.empty() ? "None." : "Nothing matches.");
  const size_t begin = query.from < total ? query.from : 0;
  const size_t end = std::min(total, begin + per_page);
  Html rows;
  for (size_t i = begin; i < end; ++i) rows.Add("{}", row(i));
  if (end - begin == total) return Table(headings, rows);
  const auto link = [&](size_t from, std::string_view text) {
    return Html("<a href='{}{}'>{}</a>", Link({query.job, query.search, from}), Anchor(query),
                text);
  };
  return Html("{}<nav class='pager'><span>{} to {} of {}</span>{}{}</nav>", Table(headings, rows),
              Grouped(begin + 1), Grouped(end), Grouped(total),
              begin > 0 ? link(begin - std::min(begin, per_page), "Previous") : Html{},
              end < total ? link(end, "Next") : Html{});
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

}  // namespace gradcoord::observe
