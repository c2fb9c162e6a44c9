#pragma once

#include <map>
#include <optional>
#include <string>

#include "gradcoord/v1/stream.pb.h"

namespace gradcoord::client {

// What a member knows of its epoch, kept for a coordinator that takes the job over. Its Session
// owns it, and starts a new one with each epoch. Not thread-safe.
//
// It has every result that a peer may still lack: each group's last success, and the errors since.
class Memory {
 public:
  // Each takes the call that was answered.
  void AddResult(const v1::Contribution& contribution, const v1::Result& result);
  void AddKey(const v1::KeyRequest& request) { keys_.emplace(request.key(), request.value()); }

  // Of a group or of the epoch. Returns whether it is news: neither had failed before.
  bool AddFailure(const v1::Alarm& alarm);

  bool failed() const { return failure_.has_value(); }
  bool ending() const { return ending_; }

  // `pending` may be null.
  v1::Memory Recall(const v1::WorkerMessage* pending) const;

 private:
  std::map<std::string, v1::Memory::Group> groups_;
  std::map<std::string, std::string> keys_;
  std::optional<v1::Error> failure_;
  bool ending_ = false;
};

}  // namespace gradcoord::client
