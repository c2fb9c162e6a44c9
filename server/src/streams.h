#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>

#include "gradcoord/core/error.h"
#include "gradcoord/server/coordinator.h"

namespace gradcoord::server {

class Job;

// The open streams, the worker that each speaks for, and everything that leaves the state machine.
// The Coordinator owns it. Not thread-safe.
//
// A stream is unbound until its Join is accepted, and is forgotten with its Goodbye or its end.
class Streams {
 public:
  struct Binding {
    Job* job;
    uint64_t worker;
  };

  void Open(StreamId stream, Time now) { unbound_.emplace(stream, now); }
  void Bind(StreamId stream, Binding binding);
  void Forget(StreamId stream);

  // Streams that have not joined yet, and when each opened.
  const std::map<StreamId, Time>& unbound() const { return unbound_; }
  const Binding* Find(StreamId stream) const;

  void Send(StreamId stream, Message message);
  // Sends a Goodbye and forgets the stream.
  void Dismiss(StreamId stream, const std::optional<Error>& error);

  void Info(const std::string& text);
  void Warn(const std::string& text);
  void Warn(const std::string& job, uint64_t epoch, const Error& error);  // Also a kRefusal.

  void Watch() { watched_ = true; }
  bool watched() const { return watched_; }
  void Report(Event event);

  Output& output() { return output_; }

 private:
  std::map<StreamId, Time> unbound_;
  std::unordered_map<StreamId, Binding> bound_;
  Output output_;
  bool watched_ = false;
};

inline std::shared_ptr<v1::CoordinatorMessage> NewMessage() {
  return std::make_shared<v1::CoordinatorMessage>();
}

Message ErrorResult(const v1::RoundId& round, const Error& error);
Message AlarmMessage(v1::Alarm::Scope scope, const v1::RoundId& round, const v1::Error& error);

}  // namespace gradcoord::server
