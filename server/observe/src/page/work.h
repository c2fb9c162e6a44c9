#pragma once

#include "metrics/view.h"
#include "page/html.h"

// Ranks' own time for a step, by phase. Any thread may call these.
namespace gradcoord::observe {

// Its total, and a bar in which `longest` fills the width.
Html WorkBar(const v1::MemberStatus& member, Time longest);

// The colours of the phases in which some rank works.
Html WorkLegend(const v1::JobStatus& job);

// The slowest rank beside the median one, in figures.
Html WorkTable(const v1::JobStatus& job);

}  // namespace gradcoord::observe
