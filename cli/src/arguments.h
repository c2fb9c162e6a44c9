#pragma once

namespace gradcoord::cli {

// Parses the command line of `gradcoord`, does what it says, and returns the exit code. Call it
// before any thread starts.
int RunCommandLine(int argc, char** argv);

}  // namespace gradcoord::cli
