#pragma once

#include <optional>
#include <string>

#include "gradcoord/client/session.h"
#include "gradcoord/client/status.h"

namespace gradcoord::test {

// How a session's call ended, in parts that a test can read whether or not it failed.
struct Answer {
  explicit Answer(const client::Answer& answer) : error(ErrorOf(answer.status())) {
    if (!answer.ok()) return;
    result = answer->result();
    value = answer->key_value().value();
  }

  std::optional<Error> error;
  v1::Result result;  // Of a round.
  std::string value;  // Of a key.
};

}  // namespace gradcoord::test
