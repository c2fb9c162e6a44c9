#pragma once

#include <optional>
#include <span>

#include "gradcoord/core/error.h"
#include "rounds/group.h"
#include "rounds/roster.h"

// Following who waits on whom. A rank waits in at most one round, so the answers are exact.
namespace gradcoord::server {

// A cycle of ranks that wait on each other among the `blocked` groups, or nothing.
std::optional<Error> FindDeadlock(std::span<Group* const> blocked, const Roster& roster);

// Names the ranks that hold up a blocked group, looking past those that are held up themselves.
Error ExplainStall(const Group& group, const Roster& roster, Time now);

// For an open round that lacks members which have gone, and should have stayed.
Error ExplainLeftEarly(const Group& group, const Roster& roster);

}  // namespace gradcoord::server
