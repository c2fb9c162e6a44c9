#pragma once

#include <cstdint>
#include <unordered_map>

#include "gradcoord/v1/status.pb.h"
#include "rounds/round.h"

namespace gradcoord::server {

// What people see of the rounds that a group has ended: in `gradcoord status`, and as events. No
// result depends on it. Its Group owns it. Not thread-safe.
class History {
 public:
  void Add(Roster& roster, const Round& round, const Message& answer, Time now);
  // Counts on from the rounds of another coordinator.
  void Resume(uint64_t rounds) { status_.set_rounds(rounds); }

  // Only the fields that tell of past rounds.
  const v1::GroupStatus& status() const { return status_; }

 private:
  static constexpr int kRecent = 8;

  void CountLast(std::optional<int> rank, bool is_timed);

  v1::GroupStatus status_;
  uint64_t timed_steps_ = 0;  // Once there are any, only these count towards the rank that is last.
  int leader_ = 0;
  std::unordered_map<int, uint64_t> times_last_;  // By rank.
};

}  // namespace gradcoord::server
