#include "gradcoord/core/token.h"

#include <algorithm>

#include "gradcoord/core/limits.h"

namespace gradcoord {

std::optional<std::string> CheckToken(std::string_view token) {
  if (token.size() > limits::kTokenBytes) {
    return "the token has " + std::to_string(token.size()) + " bytes; the limit is " +
           std::to_string(limits::kTokenBytes);
  }
  if (std::any_of(token.begin(), token.end(), [](char c) { return c <= ' ' || c > '~'; })) {
    return "the token must be printable ASCII, with no spaces inside it";
  }
  return std::nullopt;
}

}  // namespace gradcoord
