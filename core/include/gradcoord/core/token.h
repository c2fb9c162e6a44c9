#pragma once

#include <optional>
#include <string>
#include <string_view>

// Bearer tokens. No message ever quotes one.
namespace gradcoord {

// Why `token` cannot travel in a request's header, or nothing. Empty means no token.
std::optional<std::string> CheckToken(std::string_view token);

// Its time depends on the length of `presented` alone.
bool TokensEqual(std::string_view presented, std::string_view expected);

}  // namespace gradcoord
