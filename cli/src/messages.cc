#include "messages.h"

#include <unistd.h>

#include <cstdio>

#include <nlohmann/json.hpp>

#include "absl/time/time.h"

namespace gradcoord::cli {
namespace {

bool json_lines = false;

}  // namespace

const char* LineStart() { return isatty(STDERR_FILENO) != 0 ? "\r\x1b[K" : ""; }

void UseJsonLines() { json_lines = true; }

std::string MessageLine(std::string_view level, const std::string& message,
                        std::chrono::system_clock::time_point time) {
  if (!json_lines) return LineStart() + ("gradcoord: " + message) + "\n";
  using Json = nlohmann::ordered_json;
  const Json line = {{"time", absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::FromChrono(time),
                                               absl::UTCTimeZone())},
                     {"level", level},
                     {"message", message}};
  return line.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n";
}

void Say(const std::string& message) { std::fputs(MessageLine("error", message).c_str(), stderr); }

void Warn(const std::string& message) {
  std::fputs(MessageLine("warning", (json_lines ? "" : "warning: ") + message).c_str(), stderr);
}

int Fail(const std::string& message) {
  Say(message);
  return kExitFailure;
}

}  // namespace gradcoord::cli
