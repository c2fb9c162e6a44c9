#include <gtest/gtest.h>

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

TEST(Simulator, QuickBatchBreaksNoRuleAndMeetsEveryFaultAndOutcome) {
  Tally tally;
  for (uint64_t seed = 1; seed <= kRuns; ++seed) {
    ASSERT_EQ(Simulate(seed, tally), "") << "Replay it with: scripts/simulate --seed " << seed;
  }
  for (const std::string_view trouble : kTroubleNames) EXPECT_GT(tally[trouble], 0) << trouble;
  for (const char* event : {"fault: cut",
                            "fault: cut while reconnecting",
                            "fault: cut that neither end notices",
                            "fault: short freeze",
                            "fault: lost request",
                            "fault: lost result",
                            "fault: lost inquiry",
                            "fault: lost alarm",
                            "fault: repeated request",
                            "fault: repeated reply",
                            "fault: request of an old round",
                            "fault: request of an old epoch",
                            "outcome: right result",
                            "outcome: rejoined",
                            "outcome: failure callback",
                            "outcome: stall warning",
                            "outcome: intruder refused",
                            "ArgumentError",
                            "LayoutError",
                            "ReplicaError",
                            "OrderError",
                            "StallError",
                            "MembershipChanged",
                            "JoinError",
                            "Unavailable"}) {
    EXPECT_GT(tally[event], 0) << event;
  }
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
