#include "simulate.h"

#include <algorithm>
#include <array>
#include <deque>

#include "sim/elastic/pool.h"
#include "sim/program/launcher.h"
#include "sim/progress/reporting_job.h"

namespace gradcoord::sim {

std::string Simulate(uint64_t seed, Tally& tally, std::ostream* trace) {
  constexpr Time kForever = std::chrono::hours(8);
  constexpr std::array<size_t, 5> kKeptEnded = {0, 1, 2, 100, 100};
  Schedule schedule(seed, tally, trace);
  // The other timers have their defaults. These are shorter because idle ticks cost real time.
  const server::Config config{.stall_warning = std::chrono::seconds(15),
                              .stall_timeout = std::chrono::seconds(75),
                              .abandon_timeout = std::chrono::seconds(60),
                              .keep_ended = kKeptEnded[schedule.Bits() % kKeptEnded.size()]};
  Site site(config, MakeClimate(schedule), schedule);
  std::deque<Launcher> jobs;
  std::deque<Pool> pools;
  std::deque<ReportingJob> reporting;
  const size_t count = schedule.Between(1, 3);
  for (size_t job = count; job > 0; --job) {
    const std::string name = "job" + std::to_string(job);
    const int kind = site.climate().mild() ? schedule.Between(0, 3) : 0;
    if (kind == 0) pools.emplace_back(name, site, schedule);
    if (kind == 1) reporting.emplace_back(MakeScript(name, schedule), site, schedule);
    if (kind >= 2) jobs.emplace_back(MakePlan(name, schedule), site, schedule);
  }

  // Once the workers have gone, the post-mortems outlast six days and a restart, but not a week.
  enum class Stage { kRunning, kSixDaysLater, kAWeekLater, kOver } stage = Stage::kRunning;
  const auto advance = [&] {
    if (stage != Stage::kAWeekLater) {
      for (ReportingJob& job : reporting) job.CheckPostMortem(config.keep_ended >= count);
    }
    site.Skip(std::chrono::days(stage == Stage::kRunning ? 6 : 1));
    if (stage == Stage::kRunning && site.climate().stored) site.RestartAll();
    stage = static_cast<Stage>(static_cast<int>(stage) + 1);
  };
  const auto done = [](const auto& all) {
    return std::all_of(all.begin(), all.end(), [](const auto& job) { return job.done(); });
  };
  const auto leftovers = [&] {
    return site.Leftovers(stage == Stage::kAWeekLater ? 0 : config.keep_ended);
  };
  std::function<void()> tick = [&] {
    const bool workers_done = done(jobs) && done(pools) && done(reporting);
    if (workers_done && schedule.pending() == 0 && leftovers().empty()) advance();
    if (stage == Stage::kOver) return;
    if (schedule.now() > kForever) {
      schedule.Violate(workers_done ? leftovers() : "a worker waits for ever");
    }
    site.Tick();
    for (Launcher& job : jobs) job.Tick();
    for (Pool& pool : pools) pool.Tick();
    for (ReportingJob& job : reporting) job.Tick();
    schedule.After(server::Coordinator::kTick, [&] { tick(); });
  };
  tick();
  while (schedule.pending() > 0 && schedule.violation().empty()) schedule.RunNext();

  for (Launcher& job : jobs) job.model().CheckEnd();
  return schedule.violation();
}

}  // namespace gradcoord::sim
