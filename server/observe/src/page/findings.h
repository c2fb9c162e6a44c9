#pragma once

#include <string>
#include <vector>

#include "metrics/view.h"
#include "page/html.h"

// What there is to say of a job, in words. Any thread may call these.
namespace gradcoord::observe {

struct Finding {
  // In the order that they are listed. A calm one needs no action, and a past one is over.
  enum class Level { kBad, kWatch, kCalm, kGood, kPast };

  Level level;
  std::string word;    // "hang".
  std::string detail;  // "Rank 7 (node-b, pid 12) has not moved for 2 min 3 s, ..."
  Html (*evidence)(const v1::JobStatus&) = nullptr;  // For the job's own page.

  const char* tone() const;  // A class of the style sheet.
};

// Never empty. The first is the job's state at a glance.
using Findings = std::vector<Finding>;
Findings FindingsOf(const JobView& job, WallTime now);
Findings FindingsOfEnded(const v1::JobStatus& job);

Html Badge(const Findings& findings);
Html Summary(const Findings& findings);  // A line or two, for a list of jobs.
Html Banners(const Findings& findings, const v1::JobStatus& job);

}  // namespace gradcoord::observe
