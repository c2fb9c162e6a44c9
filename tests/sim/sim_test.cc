#include <gtest/gtest.h>

#include <array>
#include <sstream>

#include "plan.h"
#include "simulate.h"

namespace gradcoord::sim {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr uint64_t kRuns = 400;
#else
constexpr uint64_t kRuns = 3000;
#endif

constexpr std::array kEvents = {
    "job: elastic",
    "job: fixed, with state",
    "job: reports its progress",
    "job: a slow rank",
    "incident: hang",
    "incident: hang with the interpreter locked",
    "incident: long work",
    "incident: long phase",
    "incident: crash",
    "incident: kill",
    "fault: a rank freezes in a long wait",
    "fault: cut",
    "fault: cut while reconnecting",
    "fault: cut that neither end notices",
    "fault: short freeze",
    "fault: lost request",
    "fault: lost result",
    "fault: lost alarm",
    "fault: repeated request",
    "fault: repeated reply",
    "fault: request of an old round",
    "fault: request of an old epoch",
    "fault: below the minimum",
    "change: newcomer",
    "change: asked to leave",
    "change: rank drained",
    "change: host drained",
    "change: newcomer on a drained host",
    "change: worker killed",
    "change: most workers killed",
    "change: long freeze",
    "change: long outage",
    "change: interrupted call",
    "coordinator: started after the workers",
    "coordinator: killed",
    "coordinator: killed with no store",
    "coordinator: stopped",
    "coordinator: machine lost",
    "coordinator: frozen",
    "coordinator: cut off from everything",
    "coordinator: cut off from the store",
    "coordinator: cut off from the store and some workers",
    "coordinator: workers split between two leaders",
    "coordinator: struck during a takeover",
    "store: outage",
    "store: failed write",
    "store: call took effect unanswered",
    "outcome: right result",
    "outcome: rejoined",
    "outcome: rejoined from inside the engine",
    "outcome: failure callback",
    "outcome: stall warning",
    "outcome: intruder refused",
    "outcome: told why it waits",
    "outcome: planned change",
    "outcome: resumed from a checkpoint",
    "outcome: step repeated",
    "outcome: a holder in a job of fixed size",
    "outcome: an evicted worker came back as no holder",
    "outcome: redirected",
    "outcome: job taken over",
    "outcome: job taken over on demand",
    "outcome: finished job taken over",
    "outcome: lease lapsed",
    "outcome: lease regained",
    "outcome: a deposed leader ended a round",
    "outcome: a result outlived its coordinator",
    "outcome: drain refused",
    "outcome: a drain ended the epoch",
    "outcome: an epoch formed after a drain and a coordinator's fault",
    "outcome: a hang was named",
    "outcome: a pool went on without a rank that hangs",
    "outcome: a straggler was named",
    "outcome: no straggler in a long run",
    "outcome: a rank left on the engine's error",
    "outcome: post-mortem taken over",
    "outcome: right first cause",
    "outcome: right first cause after a coordinator's fault",
    "ArgumentError",
    "LayoutError",
    "ReplicaError",
    "OrderError",
    "StallError",
    "MembershipChanged",
    "JoinError",
    "JobFinished",
    "Unavailable",
};

// Only the full batch is sure to meet these.
constexpr std::array kRareEvents = {
    "fault: lost inquiry",
    "fault: an hour between rounds",
    "fault: a last rank that finishes late",
    "outcome: a survivor became a spare",
    "outcome: a drained worker stayed to hand over the state",
    "outcome: a failed round outlived its coordinator",
    "outcome: a result outlived its coordinator and a rank that had it",
    "outcome: a step died with its coordinator and the ranks that had it",
};

TEST(Simulator, QuickBatchBreaksNoRuleAndMeetsEveryFaultAndOutcome) {
  Tally tally;
  for (uint64_t seed = 1; seed <= kRuns; ++seed) {
    ASSERT_EQ(Simulate(seed, tally), "") << "Replay it with: scripts/simulate --seed " << seed;
  }
  for (const std::string_view trouble : kTroubleNames) EXPECT_GT(tally[trouble], 0) << trouble;
  for (const char* event : kEvents) EXPECT_GT(tally[event], 0) << event;
  if (kRuns < 3000) return;
  for (const char* event : kRareEvents) EXPECT_GT(tally[event], 0) << event;
}

TEST(Simulator, SameSeedGivesTheSameTraceAndAnotherSeedAnother) {
  const auto trace = [](uint64_t seed) {
    Tally tally;
    std::ostringstream out;
    Simulate(seed, tally, &out);
    return out.str();
  };
  for (uint64_t seed = 1; seed <= 5; ++seed) {
    const std::string first = trace(seed);
    EXPECT_TRUE(first == trace(seed)) << seed;
    EXPECT_FALSE(first == trace(seed + 5)) << seed;
  }
}

}  // namespace
}  // namespace gradcoord::sim
