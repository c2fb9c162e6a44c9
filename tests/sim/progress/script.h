#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <tuple>

#include "gradcoord/client/reporter.h"
#include "sim/plan.h"

namespace gradcoord::sim {

// What befalls one rank in one phase. The first two outlast the stall timeout, and are no fault.
enum class Incident { kLongWork, kLongPhase, kHang, kCrash, kKill };

inline constexpr std::array kWorkPhases = {Phase::kData, Phase::kForward, Phase::kBackward,
                                           Phase::kOptimizer};

// A job whose ranks report their progress. Each step is:
//
//   data, forward, [the pair's collective], backward, [the pair's round], [a collective of all],
//   the step's round, optimizer
struct Script {
  // The calls of `plan.program`. Its second group is the pair: ranks 0 and 1.
  enum Index { kOpenPair, kDeclare, kPairRound, kStep };

  Plan plan;
  bool elastic = false;  // Of one size, so a spare takes the place of a rank that is lost.
  int steps = 0;
  Time phase_time{};
  bool has_pair_collective = false;
  bool has_pair_round = false;
  bool has_collective = false;
  bool watched = false;      // Looks at its threads are answered, as in Python,
  bool marks_waits = false;  // and may be all that tells of a wait.

  std::optional<int> slow_rank;
  Phase slow_phase = Phase::kData;

  std::map<std::tuple<int, int, Phase>, Incident> incidents;  // By step, rank and phase.
  int last_fault_step = 0;  // If the workers give up after the fault in that step.
};

Script MakeScript(std::string name, Schedule& schedule);

}  // namespace gradcoord::sim
