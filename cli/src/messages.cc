#include "messages.h"

#include <unistd.h>

#include <cstdio>
#include <system_error>

#include <nlohmann/json.hpp>

#include "absl/time/clock.h"

namespace gradcoord::cli {
namespace {

bool json_lines = false;

}  // namespace

const char* LineStart() { return isatty(STDERR_FILENO) != 0 ? "\r\x1b[K" : ""; }

void UseJsonLines() { json_lines = true; }

std::string MessageLine(std::string_view level, const std::string& message) {
  if (!json_lines) return LineStart() + ("gradcoord: " + message) + "\n";
  using Json = nlohmann::ordered_json;
  const Json line = {
      {"time", absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", absl::Now(), absl::UTCTimeZone())},
      {"level", level},
      {"message", message}};
  return line.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n";
}

void Say(const std::string& message, std::string_view level) {
  std::fputs(MessageLine(level, message).c_str(), stderr);
}

int Fail(const absl::Status& status) {
  Say(std::string{status.message()});
  return kExitFailure;
}

std::string SystemError(int number) { return std::generic_category().message(number); }

}  // namespace gradcoord::cli
