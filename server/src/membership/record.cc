#include "membership/record.h"

#include <algorithm>
#include <climits>
#include <set>
#include <tuple>
#include <utility>

#include "errors.h"

namespace gradcoord::server {
namespace {

using Member = v1::JobRecord::Member;

// With no record, this coordinator is new to a job that may be old: the run of its newest epoch.
uint64_t ChooseRun(const v1::JobRecord& last, const std::vector<Worker*>& workers) {
  if (last.epoch() > 0) return last.run();
  const Worker* newest = std::ranges::max(workers, {}, [](auto* w) { return w->join.epoch(); });
  return newest->join.run() != 0 ? newest->join.run() : newest->incarnation;
}

std::set<const Worker*> ChooseHolders(const v1::JobRecord& last, uint64_t run,
                                      const std::vector<Worker*>& workers) {
  uint64_t latest = last.epoch();
  for (const Worker* worker : workers) {
    if (worker->join.run() == run) latest = std::max(latest, worker->join.epoch());
  }
  // The last epoch did nothing without a holder that was evicted before it heard of that epoch.
  std::set<uint64_t> held_before;
  for (const v1::RankRange& range : last.holders()) {
    for (int rank = range.first(); rank <= range.last() && latest == last.epoch(); ++rank) {
      held_before.insert(last.members(rank).incarnation());
    }
  }
  std::set<const Worker*> holders;
  std::pair<bool, uint64_t> best;
  for (const Worker* worker : workers) {
    const bool current =
        worker->join.epoch() == latest || held_before.contains(worker->incarnation);
    if (!worker->join.has_progress() || worker->join.run() != run || !current) continue;
    // One that was evicted may hold a round that the survivors were told had failed.
    const std::pair claim(worker->rank.has_value(), worker->join.progress());
    if (claim > best) holders.clear();
    if (claim >= best) holders.insert(worker);
    best = std::max(best, claim);
  }
  return holders;
}

void AddHolder(int rank, v1::JobRecord& record) {
  if (record.holders().empty() || record.holders().rbegin()->last() != rank - 1) {
    record.add_holders()->set_first(rank);
  }
  record.mutable_holders()->rbegin()->set_last(rank);
}

}  // namespace

v1::JobRecord NextRecord(const v1::JobRecord& last, const JobSize& size, WorkerMap& workers) {
  std::vector<Worker*> chosen;
  for (auto& [id, worker] : workers) {
    if (worker.state == Worker::State::kWaiting && worker.stream) chosen.push_back(&worker);
  }
  v1::JobRecord record;
  record.set_job(last.job());
  record.set_run(ChooseRun(last, chosen));
  const std::set<const Worker*> holders = ChooseHolders(last, record.run(), chosen);
  if (size.elastic) {
    record.set_min_workers(size.min);
    record.set_max_workers(size.max);
    const auto order = [&](const Worker* worker) {
      return std::tuple(!holders.contains(worker), worker->rank.value_or(INT_MAX), worker->arrival);
    };
    std::ranges::sort(chosen, {}, order);
    chosen.resize(std::min<size_t>(chosen.size(), size.max));
  }
  for (auto& [id, worker] : workers) worker.rank.reset();

  // Workers may know of later epochs than this coordinator does, and numbers must not repeat.
  uint64_t epoch = last.epoch();
  std::map<std::pair<std::string, std::string>, int> places;
  for (Worker* worker : chosen) {
    epoch = std::max(epoch, worker->join.epoch());
    worker->rank = record.members_size();
    if (holders.contains(worker)) {
      AddHolder(record.members_size(), record);
      record.set_progress(worker->join.progress());
    }
    const auto [place, added] =
        places.try_emplace({worker->process.host, worker->machine}, record.places_size());
    if (added) {
      record.add_places()->set_host(worker->process.host);
      record.mutable_places()->rbegin()->set_machine(worker->machine);
    }
    Member& member = *record.add_members();
    member.set_incarnation(worker->incarnation);
    member.set_place(place->second);
    member.set_pid(worker->process.pid);
  }
  record.set_epoch(epoch + 1);
  return record;
}

std::optional<Error> CheckRecord(const v1::JobRecord& record) {
  const JobSize size(record);
  if (auto error = size.Check(record.job(), 0)) return error;
  if (record.epoch() == 0 || record.epoch() > 2 * kMaxEpoch) {
    return ArgumentError("its epoch is out of range");
  }
  if (record.members_size() < size.min || record.members_size() > size.max) {
    return ArgumentError("its members do not fit its size");
  }
  std::set<uint64_t> incarnations;
  for (const Member& member : record.members()) {
    if (member.place() >= static_cast<uint32_t>(record.places_size()) ||
        !Member::State_IsValid(member.state()) ||
        (size.elastic && !incarnations.insert(member.incarnation()).second)) {
      return ArgumentError("a member is malformed");
    }
  }
  int next = 0;
  for (const v1::RankRange& range : record.holders()) {
    if (range.first() < next || range.last() < range.first() ||
        range.last() >= record.members_size()) {
      return ArgumentError("its holders are not its members");
    }
    next = range.last() + 1;
  }
  return std::nullopt;
}

}  // namespace gradcoord::server
