#include "script.h"

#include <numeric>
#include <utility>

namespace gradcoord::sim {

Script MakeScript(std::string name, Schedule& schedule) {
  const int size = schedule.Between(2, 5);
  const bool is_long = schedule.OneIn(6);  // Enough for a straggler to be named.
  Script script{
      .plan = {.name = std::move(name),
               .world_size = size,
               .groups = {std::vector<int>(size), {0, 1}},
               .program = {{Op::kOpen, 1}, {Op::kDeclare}, {Op::kBarrier, 1}, {Op::kStep}},
               .latency_ms = schedule.OneIn(2) ? 1 : 30},
      .elastic = schedule.OneIn(2),
      .steps = is_long ? 50 : schedule.Between(6, 9),
      .phase_time = schedule.Millis(5, 60),
      .has_pair_collective = schedule.OneIn(2),
      .has_pair_round = schedule.OneIn(2),
      .has_collective = !schedule.OneIn(4),
      .watched = schedule.OneIn(2)};
  std::iota(script.plan.groups[0].begin(), script.plan.groups[0].end(), 0);
  script.marks_waits = !script.watched || is_long || schedule.OneIn(2);
  const auto any_rank = [&] { return schedule.Between(0, size - 1); };
  const auto any_phase = [&] { return kWorkPhases[schedule.Bits() % kWorkPhases.size()]; };
  if (is_long) {
    if (schedule.OneIn(2)) script.slow_rank = any_rank();
    script.slow_phase = any_phase();
    return script;
  }

  // A step commits between the two, and after them.
  for (const int step : {schedule.Between(1, 2), schedule.Between(4, 5)}) {
    const auto add = [&](Incident first, Incident last) {
      const int rank = any_rank();
      const Phase phase = any_phase();
      script.incidents[{step, rank, phase}] =
          static_cast<Incident>(schedule.Between(static_cast<int>(first), static_cast<int>(last)));
    };
    for (int count = schedule.Between(-2, 2); count > 0; --count) {
      add(Incident::kLongWork, Incident::kLongPhase);
    }
    if (schedule.OneIn(3)) continue;
    add(Incident::kHang, schedule.OneIn(3) ? Incident::kHang : Incident::kKill);
    if (script.elastic && (step <= 2 || schedule.OneIn(2))) continue;
    script.last_fault_step = step;
    break;
  }
  return script;
}

}  // namespace gradcoord::sim
