#pragma once

#include <map>
#include <string>
#include <tuple>

#include "store.h"

namespace gradcoord::sim {

// An epoch that has been announced to at least one worker.
struct Roster {
  int formation;  // Counts the job's epochs from 1, whatever their numbers.
  Time since;
  v1::Joined joined;                // Only what all members are told.
  std::map<int, uint64_t> members;  // The incarnations that have been told, by rank.
};

// Checks that an epoch has one roster, and is stored before anybody hears of it.
class Rosters {
 public:
  // `store` is null if there is none.
  Rosters(const Store* store, Schedule& schedule) : store_(store), schedule_(schedule) {}

  const Roster& Announce(const std::string& job, uint64_t incarnation, const v1::Joined& joined,
                         uint64_t term);

 private:
  const Store* store_;
  Schedule& schedule_;
  std::map<std::string, int> formations_;
  // By job, run, epoch, and how often the job had been forgotten, for then numbers can recur.
  std::map<std::tuple<std::string, uint64_t, uint64_t, int>, Roster> rosters_;
};

}  // namespace gradcoord::sim
