#pragma once

#include <variant>

#include "options.h"

// The command line of `gradcoord`. Main parses it once, before any thread starts.
namespace gradcoord::cli {

// Nothing is left to do: the help, the version or an error has been printed.
struct Exit {
  int code;
};

using Invocation = std::variant<Exit, ServeOptions, RunOptions, StatusOptions>;

Invocation ParseArguments(int argc, char** argv);

}  // namespace gradcoord::cli
