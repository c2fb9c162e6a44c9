#pragma once

#include <optional>
#include <string>
#include <string_view>

// Bearer tokens. No message ever quotes one.
namespace gradcoord {

// Why `token` cannot travel in a request's header, or nothing. Empty means no token.
std::optional<std::string> CheckToken(std::string_view token);

}  // namespace gradcoord
