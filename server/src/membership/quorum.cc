#include "membership/quorum.h"

namespace gradcoord::server {
namespace {

using State = Worker::State;

// A steady trickle of arrivals puts the start off by no more than this many `gather` times.
constexpr int kLongestGather = 5;

}  // namespace

void Quorum::Update(Time now) {
  if (workers_.Count(State::kMember) > 0 || workers_.Count(State::kWaiting) < workers_.size().min) {
    since_.reset();
  } else if (!since_) {
    since_ = now;
  }
}

bool Quorum::Ready(Time now) const {
  if (!since_) return false;
  if (workers_.ranked() == 0 && workers_.Count(State::kWaiting) < workers_.size().max &&
      now - workers_.last_arrival() < gather_ && now - *since_ < kLongestGather * gather_) {
    return false;
  }
  int connected = 0;
  for (const auto& [id, worker] : workers_.all()) {
    if (worker.state != State::kWaiting) continue;
    if (worker.rank && !worker.stream) return false;  // A survivor is worth its grace.
    connected += worker.stream ? 1 : 0;
  }
  return connected >= workers_.size().min;
}

}  // namespace gradcoord::server
