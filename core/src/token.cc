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

bool TokensEqual(std::string_view presented, std::string_view expected) {
  if (expected.empty()) return presented.empty();
  volatile size_t difference = presented.size() ^ expected.size();  // So no loop ends early.
  for (size_t i = 0; i < presented.size(); ++i) {
    difference =
        difference | static_cast<unsigned char>(presented[i] ^ expected[i % expected.size()]);
  }
  return difference == 0;
}

}  // namespace gradcoord
