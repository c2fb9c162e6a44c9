#pragma once

#include <string_view>

#include "gradcoord/observe/history.h"
#include "page/html.h"

namespace gradcoord::observe {

// One quantity over a whole run: its mean as a line and its range as a band, with marks at new
// epochs and non-finite steps.
Html Plot(std::string_view title, const History& history, Spread StepRange::*quantity);

// The loss, small and bare, for a table.
Html Sparkline(const History& history);

}  // namespace gradcoord::observe
