#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "reporting_worker.h"

namespace gradcoord::sim {

// Runs a Script. It plays the tensor engine, and checks that the coordinator names the ranks at
// fault and no others. It shares no logic with the coordinator.
class ReportingJob {
 public:
  ReportingJob(Script script, Site& site, Schedule& schedule);
  ReportingJob(const ReportingJob&) = delete;
  ReportingJob& operator=(const ReportingJob&) = delete;

  const Script& script() const { return script_; }
  bool gives_up() const { return gives_up_; }
  bool done() const;
  void Tick();

  // What the workers do.
  std::optional<Incident> TakeIncident(const ReportingWorker& worker, int step, Phase phase);
  void OnJoined(const ReportingWorker& worker);
  void OnEnter(ReportingWorker& worker);
  void OnCall(ReportingWorker& worker);
  void OnStep(int step);
  void OnSymptom(const ReportingWorker& worker) { left_on_symptoms_.insert(worker.rank()); }
  void OnUnconfirmedLeave();

  // What they are told.
  void CheckWarning(const ReportingWorker& worker, const StallWarning& warning);
  void CheckError(const ReportingWorker& worker, const Error& error);
  void CheckPostMortem(bool must_be_kept);

 private:
  struct Fault {
    Incident incident;
    int rank;
    std::string host;
    Phase phase;
    Time since;
    bool warned = false;
    std::optional<Time> named_at;
  };

  void Launch(int rank);
  void FreezeAWaiter();
  void CheckNamesTheHang(const Fault& fault, const std::string& message, Time timer);
  void CheckCause(const v1::JobHistory::Cause& cause);
  void Violate(const std::string& what);

  Script script_;
  Site& site_;
  Schedule& schedule_;
  std::vector<std::unique_ptr<ReportingWorker>> workers_;  // Ended ones too.
  // Those that wait, by formation, group and number.
  std::map<std::tuple<int, std::string, uint64_t>, std::vector<ReportingWorker*>> collectives_;
  std::map<int, Fault> faults_;  // By formation.
  std::set<int> left_on_symptoms_;
  int committed_ = 0;
  Time last_wait_{};  // When it began.
  int pauses_left_ = 1;
  bool gives_up_ = false;
  bool is_void_ = false;  // A rank that left will be taken for dead, so nothing more is promised.
};

}  // namespace gradcoord::sim
