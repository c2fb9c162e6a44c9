#pragma once

#include <deque>
#include <set>
#include <string>

#include "host.h"

namespace gradcoord::sim {

// How a run's coordinators are set up, and how badly they are treated.
struct Climate {
  bool stored = false;
  int hosts = 1;
  bool file_lock = false;  // The store shows at once that a leader's process has died.
  int faults = 0;
  bool partitions = false;  // Some of them come between workers and a coordinator,
  bool harsh = false;       // and may last long enough for workers to be evicted.

  // Whether workers must notice nothing of the coordinators' faults but a delay.
  bool mild() const { return faults == 0 || (stored && !harsh); }
};

Climate MakeClimate(Schedule& schedule);

// The coordinators of a run, their store and their network, and the faults that strike them.
class Site {
 public:
  Site(const server::Config& config, const Climate& climate, Schedule& schedule);
  Site(const Site&) = delete;
  Site& operator=(const Site&) = delete;

  const server::Config& config() const { return config_; }
  const Climate& climate() const { return climate_; }
  Network& network() { return network_; }
  std::string Addresses();  // For one worker.
  Listener& Find(const std::string& address);

  void Tick();

  // What an operator can do. Any coordinator that believes that it leads may get the drain.
  v1::StatusReply Status(const std::string& job = "") const;  // Empty if none leads.
  void Drain(const v1::DrainRequest& request, const Host::DrainListener& listener);
  // These two only while no event is pending.
  void RestartAll();
  void Skip(Time duration);

  bool struck() const { return faults_left_ < climate_.faults; }
  // Whether a fault has struck that workers may rightly be told of.
  bool excused() const { return struck() && !climate_.mild(); }
  // Whether the coordinator of that term has died or been replaced, though it may not know it.
  bool IsOver(uint64_t term) const;

  // What is left that should not be, once all workers have gone; or "".
  std::string Leftovers(size_t post_mortems) const;

 private:
  void OnOutput(Host& host, const server::Output& output);
  void Strike(Host& host);
  Time Restart(Host& host, Time delay);
  Time Partition(Host& host, Time duration, Host::Filter workers);

  const server::Config& config_;
  Climate climate_;
  Schedule& schedule_;
  Network network_;
  Store store_;
  Rosters rosters_;
  std::deque<Host> hosts_;
  int faults_left_;
  bool partitioned_ = false;  // Two in a row can silence a worker while its leader has the lease.
  std::set<int> ailing_;      // Hosts with a fault in progress.
  v1::CoordinatorMessage::BodyCase omen_;
};

}  // namespace gradcoord::sim
