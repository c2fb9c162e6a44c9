#include "takeover/held_streams.h"

#include <utility>

namespace gradcoord::server {
namespace {

// A worker that has had no answer sends a few Joins, one call and a Leave.
constexpr size_t kMostMessages = 8;

}  // namespace

bool HeldStreams::Holds(StreamId stream, const v1::WorkerMessage& message) const {
  return held_.contains(stream) || (message.has_join() && !taken_.contains(message.join().job()));
}

std::optional<Error> HeldStreams::Add(StreamId stream, const v1::WorkerMessage& message,
                                      std::vector<std::string>& wanted) {
  if (message.has_heartbeat()) return std::nullopt;  // The Join's Pulse will answer it.
  Held& held =
      held_.try_emplace(stream, Held{message.join().job(), {}, Reservation(budget_)}).first->second;
  if (!wanted_.contains(held.job)) wanted.push_back(held.job);
  wanted_[held.job].insert(stream);
  if (held.messages.size() == kMostMessages || held.memory.Grow(message.SpaceUsedLong())) {
    return Error{ErrorKind::kUnavailable, "it is still taking its jobs over"};
  }
  held.messages.push_back(message);
  return std::nullopt;
}

void HeldStreams::Drop(StreamId stream) {
  if (const auto held = held_.extract(stream)) wanted_[held.mapped().job].erase(stream);
}

std::map<StreamId, HeldStreams::Held> HeldStreams::Release(const std::string& job, bool taken) {
  if (taken) taken_.insert(job);
  std::map<StreamId, Held> released;
  if (const auto streams = wanted_.extract(job)) {
    for (const StreamId stream : streams.mapped()) released.insert(held_.extract(stream));
  }
  return released;
}

std::map<StreamId, HeldStreams::Held> HeldStreams::ReleaseAll() {
  wanted_.clear();
  return std::exchange(held_, {});
}

}  // namespace gradcoord::server
