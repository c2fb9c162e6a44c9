#pragma once

#include <prometheus/histogram.h>

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "gradcoord/observe/history.h"
#include "gradcoord/server/events.h"

// What is remembered of one job, in bounded memory. These are plain values: the Monitor owns the
// originals, guards them with its lock, and gives each reader a copy.
namespace gradcoord::observe {

using WallTime = std::chrono::system_clock::time_point;

inline double Seconds(Time time) { return std::chrono::duration<double>(time).count(); }

// An error or a warning, for the page.
struct Incident {
  WallTime at;
  std::string_view title;  // Of a literal.
  bool warning = false;
  std::string job;  // Whatever a refused Join asked for, cut short.
  std::string message;
  uint64_t times = 1;
};

// `event` is a refusal or a warning, with its error.
Incident IncidentOf(const server::Event& event, WallTime now);

// Adds to a list that is oldest first. A repeat is counted, and the oldest goes to make room.
void Remember(Incident incident, size_t capacity, std::vector<Incident>& incidents);

// The last step of the whole job.
struct LastStep {
  int64_t number = 0;
  double norm = 0;
  double coefficient = 1;
  std::optional<double> loss;
  double weight = 0;
};

struct JobLog {
  explicit JobLog(WallTime now);

  // A step of the whole job is added to `history` too.
  void Record(const server::Event& event, WallTime now, History& history);

  WallTime started;
  WallTime last_round;  // Or when the job began, or an epoch began or failed, if that was later.
  uint64_t epochs = 0;
  std::map<std::string, uint64_t> rounds;  // By call.
  uint64_t steps = 0;
  uint64_t clipped_steps = 0;
  uint64_t nonfinite_steps = 0;
  uint64_t drift = 0;  // Times that replicas differed, whether refused or warned of.
  std::map<ErrorKind, uint64_t> refusals;
  std::optional<LastStep> step;
  std::vector<Incident> incidents;
  // Copies share the histograms, which are thread-safe.
  std::shared_ptr<prometheus::Histogram> durations;
  std::shared_ptr<prometheus::Histogram> waits;
};

}  // namespace gradcoord::observe
