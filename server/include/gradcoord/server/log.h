#pragma once

#include <string>

namespace gradcoord::server {

// To spdlog's default logger, whose headers are kept apart from gRPC's to spare the compiler. Any
// thread may call it.
void Log(bool warning, const std::string& text);

}  // namespace gradcoord::server
