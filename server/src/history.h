#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <unordered_map>

#include "gradcoord/core/error.h"
#include "gradcoord/core/time.h"
#include "gradcoord/v1/status.pb.h"

namespace gradcoord::server {

// What `gradcoord status` shows of the rounds that a group has ended.
class History {
 public:
  struct Entry {
    uint64_t sequence;
    const char* call;
    std::string tag;
    Time duration;
    int last_rank;
    std::optional<ErrorKind> error;
  };

  void Add(Entry entry);
  void Resume(uint64_t rounds) { rounds_ = rounds; }  // After those of another coordinator.
  void Report(v1::GroupStatus& status) const;

 private:
  static constexpr size_t kRecent = 8;

  uint64_t rounds_ = 0;
  std::deque<Entry> recent_;
  std::unordered_map<int, uint64_t> times_last_;  // By rank.
};

}  // namespace gradcoord::server
