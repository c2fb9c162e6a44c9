#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "gradcoord/v1/stream.pb.h"

namespace gradcoord::client {

// Where a member stands in each group of its epoch. It numbers contributions, and tells which
// alarms of rounds are news. Its Session owns it. Not thread-safe.
//
// A group's rounds are numbered from 1 with no gaps. No failure is news twice, however many streams
// repeat its alarm.
class RoundOrder {
 public:
  void StartEpoch() { groups_.clear(); }

  // Gives the contribution its sequence and, in the group of all ranks, says if it is a boundary.
  void Enter(v1::Contribution& contribution);

  // Notes that the round has failed, and returns whether that is news.
  bool OnAlarm(const v1::RoundId& round);

 private:
  struct Group {
    uint64_t entered = 0;
    uint64_t alarmed = 0;  // The last round whose alarm was news.
  };

  std::map<std::string, Group> groups_;
  int boundary_level_ = 0;  // It outlasts epochs.
};

}  // namespace gradcoord::client
