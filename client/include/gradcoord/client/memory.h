#pragma once

#include <deque>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "gradcoord/v1/stream.pb.h"

namespace gradcoord::client {

// What a member knows of its epoch, kept for a coordinator that takes the job over. Its Session
// owns it, and starts a new one with each epoch. Not thread-safe.
//
// It has every result that a peer may still lack: each group's last success, and the errors since.
class Memory {
 public:
  using Call = std::shared_ptr<const v1::WorkerMessage>;

  // Each takes the call that was answered.
  void AddResult(const Call& call, const v1::Result& result);
  void AddKey(const Call& call);

  void AddAlarm(const v1::Alarm& alarm);

  bool ending() const { return ending_; }

  // `pending` may be null.
  v1::Memory Recall(const Call& pending) const;

 private:
  struct Layout {
    uint64_t id;
    Call declare;
  };

  struct Group {
    Call opening;  // Null for the group of all ranks.
    std::deque<v1::Result> results;
    std::list<Layout> layouts;  // Least recently used first.
    std::optional<v1::Error> failure;
  };

  std::map<std::string, Group> groups_;
  std::map<std::string, Call> keys_;
  std::optional<v1::Error> failure_;
  bool ending_ = false;
};

}  // namespace gradcoord::client
