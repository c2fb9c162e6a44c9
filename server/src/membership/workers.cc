#include "membership/workers.h"

#include <algorithm>
#include <utility>

#include "membership/record.h"

namespace gradcoord::server {

WorkerId Workers::IdOf(const v1::Join& join) const {
  return size_.elastic ? join.incarnation() : static_cast<WorkerId>(join.rank());
}

int Workers::Newcomers() const {
  if (!size_.elastic) return 0;
  const int survivors = std::max(ranked_ - Count(State::kMember), 0);
  return std::max(size_.Fit(ranked_ + Usable(State::kWaiting) - survivors) - ranked_, 0);
}

bool Workers::Draining() const {
  return Usable(State::kMember) < Count(State::kMember) &&
         Usable(State::kMember) + Usable(State::kWaiting) >= size_.smallest();
}

Worker& Workers::OnJoin(StreamId stream, const v1::Join& join, Time now) {
  const WorkerId id = IdOf(join);
  if (!all_.contains(id)) {
    Add(id, {.incarnation = join.incarnation(),
             .process = {join.host(), join.pid()},
             .machine = join.machine(),
             .arrival = ++arrivals_,
             .born = BirthOf(join, now)});
    last_arrival_ = now;
  }
  Worker& worker = all_.at(id);
  if (worker.stream && *worker.stream != stream) {
    context_.streams.Dismiss(*worker.stream,
                             Error{ErrorKind::kUnavailable, "a newer stream took over"});
  }
  if (worker.stream != stream) {
    worker.reconnected_at =
        context_.leadership && join.attempt() > 1 ? std::optional(now) : std::nullopt;
  }
  // No limit has counted unknown fields, and a message keeps their room after it discards them.
  v1::Join known = join;
  known.DiscardUnknownFields();
  worker.join = known;
  worker.stream = stream;
  worker.heard = now;
  return worker;
}

void Workers::Restore(Time now) {
  const v1::JobRecord& record = record_.get();
  for (int rank = 0; rank < record.members_size(); ++rank) {
    const v1::JobRecord::Member& member = record.members(rank);
    if (member.state() != v1::JobRecord::Member::STATE_PRESENT) continue;
    const v1::JobRecord::Place& place = record.places(static_cast<int>(member.place()));
    const WorkerId id = size_.elastic ? member.incarnation() : static_cast<WorkerId>(rank);
    Add(id, {.incarnation = member.incarnation(),
             .process = {place.host(), member.pid()},
             .machine = place.machine(),
             .state = State::kMember,
             .rank = rank,
             .heard = now});
  }
  ranked_ = Count(State::kMember);
}

bool Workers::UpdateQuorum(Time now) {
  if (Count(State::kMember) > 0 || Count(State::kStray) > 0 ||
      Usable(State::kWaiting) < size_.smallest()) {
    enough_since_.reset();
    return false;
  }
  if (!enough_since_) enough_since_ = now;
  if (size_.elastic && record_.get().epoch() == 0 &&
      (past_.Missing(now) > 0 || now < context_.expects_workers_until)) {
    return false;
  }
  // A steady trickle of arrivals puts the start off by no more than this many `gather` times.
  constexpr int kLongestGather = 5;
  const Time gather = context_.config.gather;
  if (ranked_ == 0 && Usable(State::kWaiting) < size_.largest() && now - last_arrival_ < gather &&
      now - *enough_since_ < kLongestGather * gather) {
    return false;
  }
  int connected = 0;
  for (const auto& [id, worker] : all_) {
    if (worker.state != State::kWaiting) continue;
    if (worker.rank && !worker.stream) return false;  // A survivor is worth its grace.
    connected += worker.stream && !worker.drained ? 1 : 0;
  }
  return connected >= size_.smallest();
}

void Workers::ChooseMembers(uint64_t committed_rounds) {
  v1::JobRecord& record = record_.Change();
  const v1::JobRecord last = std::exchange(record, NextRecord(record, size_, all_));
  if (size_.elastic) record.set_fresh_start(past_.Judge(last, record, all_));
  record.set_committed_rounds(committed_rounds);
  for (auto& [id, worker] : all_) {
    if (worker.rank) SetState(worker, State::kMember);
  }
  ranked_ = record.members_size();
  enough_since_.reset();
}

void Workers::SetState(Worker& worker, State state) {
  Tally(worker, -1);
  worker.state = state;
  Tally(worker, 1);
}

void Workers::FollowDrains() {
  for (auto& [id, worker] : all_) {
    Tally(worker, -1);
    worker.drained = IsDrained(worker);
    Tally(worker, 1);
  }
}

void Workers::MarkLastEpoch() { record_.Change().set_last_epoch(true); }

void Workers::Unrank(Worker& worker, v1::JobRecord::Member::State fate) {
  if (!worker.rank) return;
  record_.Change().mutable_members(*worker.rank)->set_state(fate);
  worker.rank.reset();
  --ranked_;
}

void Workers::Remove(WorkerId id, const std::optional<Error>& error) {
  Worker& worker = all_.at(id);
  Unrank(worker, v1::JobRecord::Member::STATE_LOST);
  if (worker.stream) context_.streams.Dismiss(*worker.stream, error);
  Tally(worker, -1);
  record_size_.Remove({worker.process.host, worker.machine});
  all_.erase(id);
}

void Workers::Add(WorkerId id, Worker worker) {
  worker.drained = IsDrained(worker);
  Tally(worker, 1);
  record_size_.Add({worker.process.host, worker.machine});
  all_[id] = std::move(worker);
}

void Workers::Tally(const Worker& worker, int more) {
  counts_[static_cast<int>(worker.state)] += more;
  if (worker.drained) drained_[static_cast<int>(worker.state)] += more;
}

bool Workers::IsDrained(const Worker& worker) const {
  return std::ranges::count(record_.get().drained(), worker.incarnation) > 0 ||
         std::ranges::count(record_.get().drained_hosts(), worker.process.host) > 0;
}

}  // namespace gradcoord::server
