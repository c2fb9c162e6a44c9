#include "simulate.h"

#include <algorithm>
#include <deque>

#include "launcher.h"

namespace gradcoord::sim {

std::string Simulate(uint64_t seed, Tally& tally, std::ostream* trace) {
  constexpr Time kForever = std::chrono::minutes(10);
  // The other timers have their defaults. These are shorter because idle ticks cost real time.
  const server::Config config{.stall_warning = std::chrono::seconds(15),
                              .stall_timeout = std::chrono::seconds(75)};
  Schedule schedule(seed, tally, trace);
  Network network(config, schedule);
  std::deque<Launcher> jobs;
  for (int job = schedule.Between(1, 3); job > 0; --job) {
    jobs.emplace_back(MakePlan("job" + std::to_string(job), schedule), network, schedule);
  }

  const server::Coordinator& coordinator = network.coordinator();
  const auto workers_done = [&] {
    return std::all_of(jobs.begin(), jobs.end(), [](const Launcher& job) { return job.done(); });
  };
  std::function<void()> tick = [&] {
    network.Tick();
    for (Launcher& job : jobs) job.Tick();
    if (schedule.pending() == 0 && workers_done() &&
        coordinator.Status({}, schedule.now()).jobs().empty()) {
      return;
    }
    if (schedule.now() > kForever) {
      schedule.Violate(workers_done() ? "the coordinator keeps a job whose workers have ended"
                                      : "a worker waits for ever");
    }
    schedule.After(server::Coordinator::kTick, [&] { tick(); });
  };
  tick();
  while (schedule.pending() > 0 && schedule.violation().empty()) schedule.RunNext();

  for (Launcher& job : jobs) job.model().CheckEnd();
  if (coordinator.bytes_held() != 0) schedule.Violate("the coordinator still holds bytes");
  return schedule.violation();
}

}  // namespace gradcoord::sim
