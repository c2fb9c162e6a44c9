#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <unordered_map>

#include "gradcoord/core/error.h"
#include "gradcoord/core/time.h"
#include "gradcoord/v1/status.pb.h"
#include "rounds/round.h"

namespace gradcoord::server {

// What people see of the rounds that a group has ended: in `gradcoord status`, and as events. No
// result depends on it. Its Group owns it. Not thread-safe.
class History {
 public:
  History(Roster& roster, bool whole_job) : roster_(roster), whole_job_(whole_job) {}

  void Add(uint64_t sequence, const Round& round, const Message& answer,
           std::optional<ErrorKind> error, Time now);
  void Resume(uint64_t rounds) { rounds_ = rounds; }  // After those of another coordinator.
  void Report(v1::GroupStatus& status) const;

 private:
  static constexpr size_t kRecent = 8;

  struct Entry {
    uint64_t sequence;
    const char* call;
    std::string tag;
    Time duration;
    int last_rank;
    std::optional<ErrorKind> error;
  };

  Roster& roster_;
  bool whole_job_;
  uint64_t rounds_ = 0;
  std::deque<Entry> recent_;
  std::unordered_map<int, uint64_t> times_last_;  // By rank.
};

}  // namespace gradcoord::server
