#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "gradcoord/client/session.h"
#include "server/answer.h"
#include "sim/coordinator/site.h"
#include "sim/plan.h"

namespace gradcoord::sim {

// What an application trains. The hash is of every step's result so far.
struct State {
  uint64_t steps = 0;
  uint64_t hash = 0;

  bool operator==(const State&) const = default;
};

// A job that trains for a number of steps, while its members change.
struct Course {
  std::string name;
  bool elastic = true;
  int min_workers = 0;
  int max_workers = 0;
  int multiple_of = 1;
  uint64_t steps = 0;
  int latency_ms = 0;
  bool gentle = false;  // Its only changes are planned ones.

  int smallest() const { return (min_workers + multiple_of - 1) / multiple_of * multiple_of; }
};

// What the ledger knows of one process.
struct Account {
  std::string name;
  std::string host;
  std::optional<State> state;
  int formation = 0;       // The last that it heard of,
  int rank = 0;            // its rank there,
  uint64_t term = 0;       // and who last told it of a result or a failure there.
  int announced = 0;       // The last formation that it was sent.
  bool ending = false;     // Its last step said so.
  bool evicted = false;    // It has been told so, since it heard of `formation`.
  bool may_blame = false;  // It has been harmed, or left without notice.
  bool has_left = false;
  std::optional<Time> harm_ends;
};

// Keeps the books of a course: what each epoch started from, who applied which step, and whom the
// next epoch may then call a holder. It shares no logic with the coordinator.
class Ledger {
 public:
  Ledger(Course course, const Site& site, Schedule& schedule)
      : course_(std::move(course)), site_(site), schedule_(schedule) {}

  const Course& course() const { return course_; }
  const Plan& plan(const Account& account) const { return epochs_.at(account.formation).plan; }
  bool finished() const { return steps_done_.contains(course_.steps); }
  // Whether nothing has gone wrong in the account's epoch that workers may rightly notice.
  bool Untroubled(const Account& account) const;

  void OnArrival(const Account& account) { arrived_.insert(&account); }
  void OnAnnounced(Account& account, const Roster& roster, int rank, uint64_t term);
  void OnJoined(Account& account, const Roster& roster, int rank);
  void OnCall(const Account& account, int index, bool leaving);
  // Applies it to the account's state.
  void OnResult(Account& account, int index, const test::Answer& answer, uint64_t term);
  void OnError(const Account& account, const Error& error);
  void OnAskedToLeave() { anybody_left_ = true; }
  // In that epoch. Once it is `stored`, it must hold.
  void OnDrain(const std::string& host, uint64_t epoch, bool stored);
  bool MayBeDrained(const std::string& host) const { return drains_.contains(host); }
  void Save(const Account& account) { checkpoint_ = *account.state; }

  void Violate(const Account& account, const std::string& what);

 private:
  struct Round {
    size_t callers = 0;
    bool leaving = false;
    bool draining = false;               // A member was sure to be drained before it was complete.
    std::set<const Account*> newcomers;  // Those that waited before it was complete.
    std::string answer;
    State after;
    std::map<int, uint64_t> heard;  // From which term, by rank.
  };

  struct Epoch {
    const Roster* roster = nullptr;
    Plan plan;
    int restored_at = 0;  // The call that stands for the holders' broadcast.
    std::optional<State> start;
    bool from_checkpoint = false;
    std::map<int, Round> rounds;  // By call.
    std::map<int, const Account*> members;
    std::set<int> failed;  // Ranks that have been given an error, and so may rejoin.

    // Of its members, as they came from the epoch before.
    std::set<int> survivors;  // By their ranks there.
    bool survivor_holds = false;
    bool evicted_holds = false;
    bool undrained_holds = false;
    bool has_drained = false;
  };

  void Open(Epoch& epoch, const Roster& roster);
  bool IsSurvivor(const Account& account, uint64_t term) const;
  void CheckHolder(const Account& account, Epoch& epoch, int rank, bool survivor, uint64_t term);
  std::optional<uint64_t> DrainedIn(const Account& account) const;
  void CheckDrains(const Account& account, Epoch& epoch, int rank, bool survivor);
  void CheckAgreement(const Account& account, Epoch& next);
  bool MayEnd(const Epoch& epoch, const Round& round, bool ending) const;
  void Apply(Account& account, Round& round, const v1::Result& result);

  Course course_;
  const Site& site_;
  Schedule& schedule_;
  std::map<int, Epoch> epochs_;  // By formation.
  std::set<const Account*> arrived_;
  std::map<std::string, std::optional<uint64_t>> drains_;  // By host: the epoch, once it must hold.
  bool anybody_left_ = false;
  State checkpoint_;
  std::set<uint64_t> steps_done_;
};

}  // namespace gradcoord::sim
