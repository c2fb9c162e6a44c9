#pragma once

#include <prometheus/histogram.h>

#include <array>
#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "gradcoord/server/events.h"
#include "metrics/history.h"

namespace gradcoord::observe {

using WallTime = std::chrono::system_clock::time_point;

inline double Seconds(Time time) { return std::chrono::duration<double>(time).count(); }

// A count for each ErrorKind, from the first.
using KindCounts = std::array<uint64_t, static_cast<size_t>(ErrorKind::kFinished)>;
void Count(ErrorKind kind, KindCounts& counts);

// An error or a warning, for the page.
struct Incident {
  // Shared, so that a reader copies little while it holds the lock.
  struct Words {
    std::string job;  // Whatever a refused Join asked for, cut short.
    std::string message;
  };

  WallTime at;
  std::string_view title;  // Of a literal.
  bool warning = false;
  uint64_t times = 1;
  std::shared_ptr<const Words> words;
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
  bool finite = true;  // Both its gradients and its loss.
};

struct Tally {
  WallTime started;
  WallTime last_round;  // Or the start of the job or epoch, if that was later.
  uint64_t epochs = 0;
  std::map<std::string, uint64_t, std::less<>> rounds;  // By call.
  uint64_t steps = 0;
  uint64_t clipped_steps = 0;
  uint64_t nonfinite_steps = 0;
  uint64_t drift = 0;  // Times that replicas differed, whether refused or warned of.
  KindCounts refusals{};
  std::optional<LastStep> step;
};

// What is known of one job. One thread may call Record while any others read. The CoordinatorLog
// owns it, and shares it with the views that are being rendered.
class JobLog {
 public:
  static constexpr size_t kIncidents = 16;

  JobLog(std::string name, WallTime now);

  void Record(const server::Event& event, WallTime now);

  const std::string& name() const { return name_; }
  Tally tally() const;
  History history() const;
  std::vector<Incident> incidents() const;
  const prometheus::Histogram& durations() const { return durations_; }
  const prometheus::Histogram& waits() const { return waits_; }

 private:
  void RecordRound(const server::Event& event, WallTime now);
  void RecordStep(const server::Event& event, WallTime now);

  const std::string name_;
  prometheus::Histogram durations_;
  prometheus::Histogram waits_;

  mutable std::mutex mutex_;  // Guards the rest.
  Tally tally_;
  History history_;
  std::vector<Incident> incidents_;
};

}  // namespace gradcoord::observe
