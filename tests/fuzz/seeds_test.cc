#include <gtest/gtest.h>

#include "targets.h"

namespace gradcoord::fuzz {
namespace {

TEST(FuzzSeeds, ExactSumAgreesWithGmpAtEveryEdge) {
  Reached reached;
  for (const std::vector<uint8_t>& seed : Seeds()) FuzzExactSum(seed, reached);
  EXPECT_EQ(reached, (Reached{"added", "refused", "negative", "overflow", "subnormal",
                              "carry past the last limb"}));
}

TEST(FuzzSeeds, CoordinatorKeepsItsInvariantsInDeepStates) {
  Reached reached;
  for (const std::vector<uint8_t>& seed : Seeds()) FuzzCoordinator(seed, reached);
  for (const char* outcome :
       {"step",         "step in a group", "loss",           "scope",
        "weights",      "matches",         "terms",          "limits",
        "spikes",       "later epoch",     "ArgumentError",  "LayoutError",
        "ReplicaError", "OrderError",      "StallError",     "MembershipChanged",
        "Unavailable",  "JobFinished",     "ending",         "holders",
        "receipt",      "failed write",    "refused record", "result after a takeover",
        "drain",        "post-mortem",     "hang",           "stack",
        "origin",       "timed step"}) {
    EXPECT_TRUE(reached.contains(outcome)) << outcome;
  }
}

}  // namespace
}  // namespace gradcoord::fuzz
