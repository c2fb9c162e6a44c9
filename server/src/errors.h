#pragma once

#include <optional>
#include <string>
#include <utility>

#include "gradcoord/core/error.h"

// What can fail in the state machine returns std::optional<Error>, and nothing throws. A caller
// that knows more, such as the round or the rank, adds that to the message.
namespace gradcoord::server {

inline Error ArgumentError(std::string message) {
  return {ErrorKind::kArgument, std::move(message)};
}

// For the checks of core, which give only the words.
inline std::optional<Error> AsError(std::optional<std::string> problem) {
  if (!problem) return std::nullopt;
  return ArgumentError(*std::move(problem));
}

}  // namespace gradcoord::server
