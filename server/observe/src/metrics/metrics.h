#pragma once

#include <string>

#include "metrics/view.h"

namespace gradcoord::observe {

// In Prometheus's text format. The manual's reference is made from their help.
std::string RenderMetrics(const View& view);

}  // namespace gradcoord::observe
