#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "schedule.h"

namespace gradcoord::sim {

enum class Op { kSetKey, kGetKey, kOpen, kDeclare, kBarrier, kSum, kMax, kGather, kStep };

struct Call {
  Op op;
  int group = 0;
};

// What goes wrong in a job, on top of the faults that every job must ride out.
enum class Trouble {
  kNone,
  kSecondClaim,
  kWrongWorldSize,
  kWrongOperation,
  kWrongTag,
  kWrongLength,
  kWrongSettings,
  kWrongMembers,
  kWrongGroupOrder,
  kWrongLayout,
  kEarlyLeave,
  kAbort,
  kDrift,
  kStuckThread,
  kKill,
  kLongFreeze,
  kOutage,
  kChaos,  // Several of the last three, on any rank at any time.
};

inline constexpr std::array<std::string_view, 18> kTroubleNames = {
    "job: no trouble",        "job: second claim", "job: wrong world size", "job: wrong operation",
    "job: wrong tag",         "job: wrong length", "job: wrong settings",   "job: wrong members",
    "job: wrong group order", "job: wrong layout", "job: early leave",      "job: abort",
    "job: drifting replica",  "job: stuck thread", "job: killed worker",    "job: long freeze",
    "job: long outage",       "job: chaos"};

// One job of a run. In each epoch, every rank makes the calls of its groups in the program's order.
struct Plan {
  std::string name;
  int world_size = 0;
  std::vector<std::vector<int>> groups;  // The first has all ranks.
  std::vector<Call> program;
  int latency_ms = 0;  // The most that a message usually takes.

  // It strikes once, in the first epoch, when `culprit` comes to program[site].
  Trouble trouble = Trouble::kNone;
  int culprit = 0;
  int site = 0;

  const std::vector<int>& Members(int index) const { return groups[program[index].group]; }
  bool Includes(int index, int rank) const;
  std::string GroupName(int index) const;
  int Sequence(int index) const;  // Of that call's round in its group.
  std::string ToString() const;
};

Plan MakePlan(std::string name, Schedule& schedule);

// A rank's input to a call: from 512 to 1023, so that plain arithmetic on them is exact. Rank -1
// gives the value that all share. `formation` counts the job's epochs.
int64_t Input(const Plan& plan, int formation, int index, int rank);

}  // namespace gradcoord::sim
