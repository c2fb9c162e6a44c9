#pragma once

#include <string>

namespace gradcoord::trainer {

// Turns UTF-16 or UTF-32 that starts with a byte-order mark into UTF-8, with U+FFFD for each broken
// character. Anything else is returned as it is.
std::string NarrowText(std::string bytes);

}  // namespace gradcoord::trainer
