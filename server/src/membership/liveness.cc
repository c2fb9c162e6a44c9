#include "membership/liveness.h"

#include <algorithm>
#include <utility>

#include "gradcoord/server/coordinator.h"

namespace gradcoord::server {
namespace {

using State = Worker::State;

// A Join and its stream's end this close together had both waited for a coordinator that paused.
constexpr Time kBacklog = std::chrono::milliseconds(5);
// Long enough for a worker to try another address and come back.
constexpr Time kSearchInterval = std::chrono::seconds(4);
// Looking at 16,384 workers in every tick would take a tenth of a core.
constexpr Time kPausePerWorker = std::chrono::microseconds(10);

}  // namespace

void Liveness::OnTakeover(Time now) {
  last_attended_ = now;
  contacted_ = workers_.all().empty();
}

void Liveness::OnContact(Time now) {
  if (!std::exchange(contacted_, true)) RestartTimers(now);
}

void Liveness::OnStreamGone(Worker& worker, Time now) const {
  worker.heard = now;
  worker.searching = worker.reconnected_at && now - *worker.reconnected_at < kBacklog;
}

void Liveness::OnLeaseRegained(Time now) {
  lenient_until_ = now + config_.silence_timeout;
  next_search_.reset();
  last_attended_ = now;
  // What cut it off from the store may have cut it off from them, with no stream seen to close.
  RestartTimers(now);
}

void Liveness::OnTick(Time now) {
  if (contacted_ && !workers_.all().empty()) last_attended_ = now;
}

std::array<Eviction, 4> Liveness::FindOverdue(Time now) {
  if (!contacted_) return {};
  const Epoch* epoch = epoch_.get();
  const Recovery* recovery = epoch_.recovery();
  // Members that are all busy after a boundary keep nobody waiting who has the job's state.
  const bool changing =
      epoch && epoch->over() &&
      (epoch->failure() != nullptr || workers_.ranked() > workers_.Count(State::kMember));
  const bool awaited = workers_.size().elastic && workers_.Count(State::kWaiting) > 0 &&
                       (changing || workers_.Count(State::kStray) > 0);
  change_since_ = awaited ? change_since_.value_or(now) : std::optional<Time>();
  const bool late = change_since_ && now - *change_since_ >= config_.stall_timeout;
  if (now < next_look_) return {};
  const Time pause = std::ssize(workers_.all()) * kPausePerWorker;
  if (pause > Coordinator::kTick) next_look_ = now + pause;
  Eviction absent{"did not reconnect after a change of coordinator"};
  Eviction closed{"died or lost the connection"};
  Eviction silent{"sent nothing for", config_.silence_timeout,
                  "Check whether its process is stopped or its machine cut off"};
  Eviction stuck{"did not rejoin within", config_.stall_timeout,
                 "Take a stack trace of its training thread"};
  for (const auto& [id, worker] : workers_.all()) {
    if (worker.state == State::kLeaving) continue;
    const Time quiet = now - worker.heard;
    if (recovery && worker.rank && recovery->owing().contains(*worker.rank)) {
      if (quiet >= config_.silence_timeout) absent.ids.push_back(id);
    } else if (!worker.stream) {
      const Time grace =
          worker.searching ? std::max(config_.grace, config_.silence_timeout) : config_.grace;
      if (quiet >= grace && !lenient(now)) closed.ids.push_back(id);
    } else if (quiet >= config_.silence_timeout) {
      silent.ids.push_back(id);
    } else if (late && worker.state != State::kWaiting) {
      stuck.ids.push_back(id);
    }
  }
  return {absent, closed, silent, stuck};
}

// Another coordinator may lead by now, and will evict the members that do not come to it. So they
// are sent to look: at once if this one cannot help them, and otherwise now and then.
bool Liveness::SearchIsDue(Time now) {
  if (!contacted_) return false;
  const bool stuck =
      workers_.Count(State::kMember) == 0 || !epoch_.announced() || epoch_.recovery();
  if (!next_search_) next_search_ = stuck ? now : now + kSearchInterval;
  if (now < *next_search_) return false;
  next_search_ = now + kSearchInterval;
  return true;
}

void Liveness::RestartTimers(Time now) {
  for (auto& [id, worker] : workers_.all()) worker.heard = now;
}

}  // namespace gradcoord::server
