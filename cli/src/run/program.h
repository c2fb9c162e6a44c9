#pragma once

#include <string>

namespace gradcoord::cli {

// The file that a command's first word means: itself if it has a slash, and otherwise the first
// match on PATH or beside this binary. Empty if there is none.
std::string FindProgram(const std::string& name);

// Says why `name`, found at `path`, did not start, from the errno of the attempt. Returns the exit
// code that a shell would give.
int FailToStart(const std::string& name, const std::string& path, int error);

}  // namespace gradcoord::cli
