#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "gradcoord/core/error.h"
#include "rounds/group.h"
#include "rounds/roster.h"

// Following waits, through rounds and the engine, to the ranks that wait for nobody. These
// functions keep no state. Their cost grows with the ranks and the groups that wait.
namespace gradcoord::server {

struct HoldUp {
  const Group* round = nullptr;  // In which the wait is, or null for the engine.
  std::vector<int> waiting;      // Ascending, as is the next.
  std::vector<int> behind;       // Empty if all wait for each other.
  bool is_indirect = false;      // They hold it up through ranks that wait elsewhere.
  Time age{};
  // For how much of that nothing has shown that the wait will end. A rank that is behind but moves,
  // or is in a phase that may be long, or is waited for at a barrier between steps, does not hang.
  Time hung{};
};

HoldUp FollowRound(const Group& blocked, const Roster& roster, Time now);

// Of the ranks that have waited in the engine for `least` or more, if there are any.
std::optional<HoldUp> FollowEngine(const Roster& roster, Time least, Time now);

// A StallError that names those who are behind, and where they are. After `warning` it is a hang.
Error Explain(const HoldUp& hold_up, Time warning, const Roster& roster, Time now);

// An OrderError if ranks wait for each other in calls that can never meet: different collectives
// in one place of a group, or a collective and a round. Both must have lasted a while.
std::optional<Error> FindCrossedWaits(const Roster& roster, Time now);

// For ranks whose engine has timed out: a StallError that names those of the `suspects` that it
// waited for, if any can be told.
std::optional<Error> ExplainEngineTimeout(std::span<const int> timed_out,
                                          std::span<const int> suspects, const Roster& roster,
                                          Time now);

}  // namespace gradcoord::server
