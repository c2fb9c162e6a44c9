#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "budget.h"
#include "gradcoord/server/coordinator.h"

namespace gradcoord::server {

// The streams that wait for their jobs' records while a takeover lasts, with what they have sent.
// The Coordinator owns it until it has every record. Not thread-safe.
class HeldStreams {
 public:
  struct Held {
    std::string job;
    std::vector<v1::WorkerMessage> messages;
    Reservation memory;
  };

  explicit HeldStreams(Budget& budget) : budget_(budget) {}

  // Whether the message must wait: it follows one that does, or joins a job not yet taken over.
  bool Holds(StreamId stream, const v1::WorkerMessage& message) const;

  // Says why there is no room, or nothing. Adds to `wanted` a job that has not been asked for.
  std::optional<Error> Add(StreamId stream, const v1::WorkerMessage& message,
                           std::vector<std::string>& wanted);
  void Drop(StreamId stream);

  // Gives up the job's streams. If it has been `taken`, later ones need not wait.
  std::map<StreamId, Held> Release(const std::string& job, bool taken);
  std::map<StreamId, Held> ReleaseAll();

 private:
  Budget& budget_;
  std::map<StreamId, Held> held_;
  std::map<std::string, std::set<StreamId>> wanted_;  // By job.
  std::set<std::string> taken_;
};

}  // namespace gradcoord::server
