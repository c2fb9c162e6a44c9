#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "gradcoord/core/error.h"
#include "gradcoord/core/step.h"
#include "gradcoord/v1/round.pb.h"
#include "rounds/roster.h"

// Telling whether a round's members made the same call.
namespace gradcoord::server {

// Everything about a contribution that must be equal on all members.
struct Signature {
  const char* call = "";  // From CallName, so equal calls have equal pointers.
  std::string tag;
  v1::Reduction reduction = v1::REDUCTION_UNSPECIFIED;
  int length = 0;
  uint64_t layout = 0;
  StepSettings settings;
  std::string groups;     // A step's norms and limits by group, in words and a hash.
  std::string ranks;      // Of a group being opened, in words,
  size_t ranks_hash = 0;  // which can leave some out.

  bool operator==(const Signature&) const = default;
};

// The call as the user made it: "all_reduce", "finish_step".
const char* CallName(const v1::Contribution& contribution);

// Fills in `signature`, or says why the contribution has none.
std::optional<Error> ReadSignature(const v1::Contribution& contribution, Signature& signature);

// The error for a round in which `first_ranks` gave `first`, and `others` gave something else.
Error ExplainMismatch(const std::string& round, const Roster& roster, const Signature& first,
                      std::span<const int> first_ranks,
                      std::span<const std::pair<int, Signature>> others);

}  // namespace gradcoord::server
