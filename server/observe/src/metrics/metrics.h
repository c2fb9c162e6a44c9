#pragma once

#include <string>

#include "metrics/view.h"

namespace gradcoord::observe {

// In Prometheus's text format. docs/monitoring.md lists them.
std::string RenderMetrics(const View& view);

}  // namespace gradcoord::observe
