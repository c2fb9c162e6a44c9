#include "page/sections.h"

#include <algorithm>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "gradcoord/core/text.h"

namespace gradcoord::observe {
namespace {

// Where on the page the table is that a query searches.
const char* Anchor(const Query& query) {
  if (query.ended) return "#ended";
  return query.job.empty() ? "#jobs" : "#members";
}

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
  if (query.ended) parts.emplace_back("ended=1");
  if (!query.search.empty()) parts.push_back("q=" + PercentEncoded(query.search));
  if (query.from != 0) parts.push_back("from=" + std::to_string(query.from));
  return "?" + absl::StrJoin(parts, "&");
}

const v1::MemberStatus* FindMember(const v1::JobStatus& job, int rank) {
  const auto member = std::ranges::find(job.members(), rank, &v1::MemberStatus::rank);
  return member == job.members().end() ? nullptr : &*member;
}

std::string NameRanks(const v1::JobStatus& job, std::span<const int> ascending) {
  if (ascending.empty()) return "no rank";
  std::string text = FormatRanks(ascending);
  if (ascending.size() > 1) return text;
  const v1::MemberStatus* member = FindMember(job, ascending[0]);
  if (member != nullptr && !member->host().empty()) text += " (" + member->host() + ")";
  return text;
}

std::string Ago(Time age) {
  const auto seconds = std::chrono::floor<std::chrono::seconds>(age);
  return seconds.count() < 1 ? "just now" : Lasting(seconds) + " ago";
}

std::string Ago(WallTime time, WallTime now) { return Ago(std::chrono::floor<Time>(now - time)); }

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
    return Html("<a href='{}{}'>{}</a>", Link({query.job, query.search, from, query.ended}),
                Anchor(query), text);
  };
  return Html("{}<nav class='pager'><span>{} to {} of {}</span>{}{}</nav>", Table(headings, rows),
              Grouped(begin + 1), Grouped(end), Grouped(total),
              begin > 0 ? link(begin - std::min(begin, per_page), "Previous") : Html{},
              end < total ? link(end, "Next") : Html{});
}

Html SearchBox(const Query& query, std::string_view hint) {
  Html job;
  if (!query.job.empty()) job.Add("<input type='hidden' name='job' value='{}'>", query.job);
  if (query.ended) job.Add("<input type='hidden' name='ended' value='1'>");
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
