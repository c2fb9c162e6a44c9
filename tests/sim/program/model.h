#pragma once

#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "gradcoord/client/session.h"
#include "server/answer.h"
#include "sim/coordinator/site.h"
#include "sim/plan.h"

namespace gradcoord::sim {

// What one job's ranks may be told, worked out from the plan and from what was done to them. It
// shares no logic with the coordinator. A formation is an epoch, counted by the simulator.
class Model {
 public:
  Model(Plan plan, const Site& site, Schedule& schedule)
      : plan_(std::move(plan)), site_(site), schedule_(schedule) {}

  const Plan& plan() const { return plan_; }
  bool ending() const { return !finished_.empty(); }

  // What the coordinator received and sent.
  void OnArrival(int rank, const v1::RoundId& round);
  void OnFormed(int formation) { formation_ = std::max(formation_, formation); }
  void OnAlarmSent() { alarm_sent_ = true; }

  // What the ranks did, and what was done to them.
  void OnCall(int formation, int index) { ++rounds_[{formation, index}].callers; }
  void OnRejoin(int formation, int rank) { rejoined_.insert({formation, rank}); }
  void OnHarm(int rank) { harmed_.insert(rank); }
  void OnUnconfirmedLeave(int rank);  // It will be taken for dead.
  void OnFinish(int rank) { finished_.insert(rank); }

  // What the ranks were told. `from_result` is false if the session gave up by itself.
  void CheckAnswer(int formation, int index, int rank, const test::Answer& answer, bool from_result,
                   uint64_t term);
  void CheckError(int formation, int rank, const Error& error);
  void CheckJoinError(int rank, const Error& error, bool intruder);
  void CheckEnd();

  void Violate(int rank, const std::string& what);

 private:
  struct Round {
    size_t callers = 0;
    std::map<int, std::string> answers;  // By rank.
    uint64_t term = 0;                   // Of the last.
  };

  bool IsTheVerdict(const Error& error) const;
  bool SiteMustFail() const;

  Plan plan_;
  const Site& site_;
  Schedule& schedule_;
  int formation_ = 0;
  std::map<std::pair<int, int>, Round> rounds_;  // By formation and call.
  std::set<std::pair<int, int>> rejoined_;       // Formation and rank.
  std::set<int> harmed_;
  std::set<int> finished_;
  std::set<int> heard_at_site_;  // Whose calls had reached the coordinator by its first alarm.
  bool alarm_sent_ = false;
  bool unconfirmed_ = false;
  bool verdict_seen_ = false;
};

}  // namespace gradcoord::sim
