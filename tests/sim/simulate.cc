#include "simulate.h"

#include <algorithm>
#include <deque>

#include "sim/elastic/pool.h"
#include "sim/program/launcher.h"

namespace gradcoord::sim {

std::string Simulate(uint64_t seed, Tally& tally, std::ostream* trace) {
  constexpr Time kForever = std::chrono::hours(8);
  // The other timers have their defaults. These are shorter because idle ticks cost real time.
  const server::Config config{.stall_warning = std::chrono::seconds(15),
                              .stall_timeout = std::chrono::seconds(75),
                              .abandon_timeout = std::chrono::seconds(60),
                              .keep_ended = 0};
  Schedule schedule(seed, tally, trace);
  Site site(config, MakeClimate(schedule), schedule);
  std::deque<Launcher> jobs;
  std::deque<Pool> pools;
  for (int job = schedule.Between(1, 3); job > 0; --job) {
    const std::string name = "job" + std::to_string(job);
    if (site.climate().mild() && !schedule.OneIn(3)) {
      jobs.emplace_back(MakePlan(name, schedule), site, schedule);
    } else {
      pools.emplace_back(name, site, schedule);
    }
  }

  const auto done = [](const auto& all) {
    return std::all_of(all.begin(), all.end(), [](const auto& job) { return job.done(); });
  };
  std::function<void()> tick = [&] {
    const bool workers_done = done(jobs) && done(pools);
    if (workers_done && schedule.pending() == 0 && site.Leftovers().empty()) return;
    if (schedule.now() > kForever) {
      schedule.Violate(workers_done ? site.Leftovers() : "a worker waits for ever");
    }
    site.Tick();
    for (Launcher& job : jobs) job.Tick();
    for (Pool& pool : pools) pool.Tick();
    schedule.After(server::Coordinator::kTick, [&] { tick(); });
  };
  tick();
  while (schedule.pending() > 0 && schedule.violation().empty()) schedule.RunNext();

  for (Launcher& job : jobs) job.model().CheckEnd();
  return schedule.violation();
}

}  // namespace gradcoord::sim
