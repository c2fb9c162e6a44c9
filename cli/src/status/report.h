#pragma once

#include <string>

#include "gradcoord/v1/status.pb.h"

namespace gradcoord::cli {

// The reply as tables, for people. A job's length does not grow with its ranks or groups: what
// needs attention is shown, and the rest is counted.
std::string StatusReport(const std::string& address, const v1::StatusReply& reply);

}  // namespace gradcoord::cli
