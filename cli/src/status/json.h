#pragma once

#include <string>

#include "gradcoord/v1/status.pb.h"

namespace gradcoord::cli {

// The whole reply. docs/cli.md lists the keys, which scripts rely on: add to them, never rename.
std::string StatusJson(const std::string& address, const v1::StatusReply& reply);

}  // namespace gradcoord::cli
