#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "metrics/view.h"
#include "page/findings.h"
#include "page/html.h"

// The parts that the status page is made of.
namespace gradcoord::observe {

// What the reader asked for.
struct Query {
  std::string job;     // Empty for the list of jobs.
  std::string search;  // Among the jobs, or among one job's members.
  size_t from = 0;     // The first row to show.
  bool ended = false;  // The list is of the jobs that have ended.
};

// "?job=a%20b&from=50". What is empty or 0 is left out.
std::string Link(const Query& query);

const v1::MemberStatus* FindMember(const v1::JobStatus& job, int rank);  // Or null.

// "rank 7 (node-b)" or "ranks 0-3, 7".
std::string NameRanks(const v1::JobStatus& job, std::span<const int> ascending);

std::string Ago(Time age);
std::string Ago(WallTime time, WallTime now);

// `headings` are its first row.
Html Table(const Html& headings, const Html& rows);

// The rows of a long table that the query asks for, and links to the others.
Html PagedTable(const Query& query, const Html& headings, size_t total, size_t per_page,
                const std::function<Html(size_t index)>& row);
Html SearchBox(const Query& query, std::string_view hint);
bool Matches(const Query& query, std::string_view text);

// Its name, its size, `notes` and the findings.
Html JobHeading(const v1::JobStatus& job, const Findings& findings, const Html& notes);
Html MembersSection(const v1::JobStatus& job, const Query& query);
Html NonfiniteSection(const v1::JobHistory& history);
Html EpochsSection(const v1::JobHistory& history);

// All about one job but its incidents: one that runs, and one that has ended.
Html JobSections(const JobView& job, const Query& query, WallTime now);
Html PostMortem(const v1::JobStatus& job);

Html EndedList(const View& view, const Query& query);

}  // namespace gradcoord::observe
