#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <utility>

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
    Job* job = nullptr;  // Null while it is unbound.
    uint64_t worker = 0;
  };

  void Open(StreamId stream, Time now);
  void Bind(StreamId stream, Binding binding);
  void Forget(StreamId stream);

  // Streams that have not joined yet, and when each opened.
  const std::map<StreamId, Time>& unbound() const { return unbound_; }
  const Binding* Find(StreamId stream) const;  // Null unless it is open.

  void Send(StreamId stream, Message message) {
    output_.sends.push_back({stream, std::move(message)});
  }
  // Sends an empty message, which the caller fills in before the event ends.
  v1::CoordinatorMessage& SendNew(StreamId stream);
  // Sends a Goodbye and forgets the stream.
  void Dismiss(StreamId stream, const std::optional<Error>& error);

  void Info(const std::string& text);
  void Warn(const std::string& text);
  void Warn(const std::string& job, uint64_t epoch, const Error& error);  // Also a kRefusal.
  void Report(Event event) { output_.events.push_back(std::move(event)); }

  Output& output() { return output_; }

 private:
  std::map<StreamId, Time> unbound_;
  std::unordered_map<StreamId, Binding> open_;
  Output output_;
};

inline std::shared_ptr<v1::CoordinatorMessage> NewMessage() {
  return std::make_shared<v1::CoordinatorMessage>();
}

Message ErrorResult(const v1::RoundId& round, const Error& error);

}  // namespace gradcoord::server
