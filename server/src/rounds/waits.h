#pragma once

#include <optional>
#include <span>

#include "gradcoord/core/error.h"
#include "rounds/group.h"
#include "rounds/roster.h"

// Rounds that can never end. A rank waits in at most one, so the answers are exact.
namespace gradcoord::server {

// A cycle of ranks that wait on each other among the `blocked` groups, or nothing.
std::optional<Error> FindDeadlock(std::span<Group* const> blocked, const Roster& roster);

// For an open round that lacks members which have gone, and should have stayed.
Error ExplainLeftEarly(const Group& group, const Roster& roster);

}  // namespace gradcoord::server
