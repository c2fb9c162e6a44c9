#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "metrics/view.h"
#include "page/html.h"

// The parts that the status page is made of.
namespace gradcoord::observe {

// What the reader asked for.
struct Query {
  std::string job;     // Empty for the list of jobs.
  std::string search;  // Among the jobs, or among one job's members.
  size_t from = 0;     // The first row to show.
};

// "?job=a%20b&from=50". What is empty or 0 is left out.
std::string Link(const Query& query);

// How a job is doing, at a glance.
struct Health {
  enum class Level { kBad, kWatch, kGood };  // In the order that they are listed.

  Level level;
  std::string word;    // "stalled".
  std::string detail;  // "Waiting 2 min 3 s for rank 7 (node-b)."

  const char* tone() const;  // A class of the style sheet.
};
Health HealthOf(const JobView& job, WallTime now);
Html Badge(const Health& health);

// "rank 7 (node-b)" or "ranks 0-3, 7".
std::string NameRanks(const v1::JobStatus& job, std::span<const int> ascending);

std::string Ago(WallTime time, WallTime now);

// `headings` are its first row.
Html Table(const Html& headings, const Html& rows);

// The rows of a long table that the query asks for, and links to the others.
Html PagedTable(const Query& query, const Html& headings, size_t total, size_t per_page,
                const std::function<Html(size_t index)>& row);
Html SearchBox(const Query& query, std::string_view hint);
bool Matches(const Query& query, std::string_view text);

Html MembersSection(const JobView& job, const Query& query);

// All about one job but its incidents.
Html JobSections(const JobView& job, const Query& query, WallTime now);

}  // namespace gradcoord::observe
