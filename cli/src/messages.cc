#include "messages.h"

#include <unistd.h>

#include <cstdio>
#include <system_error>

namespace gradcoord::cli {

const char* LineStart() { return isatty(STDERR_FILENO) != 0 ? "\r\x1b[K" : ""; }

void Say(const std::string& message) {
  std::fputs((LineStart() + ("gradcoord: " + message) + "\n").c_str(), stderr);
}

int Fail(const absl::Status& status) {
  Say(std::string{status.message()});
  return kExitFailure;
}

std::string SystemError(int number) { return std::generic_category().message(number); }

}  // namespace gradcoord::cli
