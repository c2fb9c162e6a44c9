#include "membership/record.h"

#include <algorithm>
#include <set>
#include <tuple>
#include <utility>

#include "errors.h"

namespace gradcoord::server {
namespace {

using Member = v1::JobRecord::Member;

// Whether `last` is of spares that stood in for missing members, and have nothing to show for it.
// It must not make strangers of those members, if they come after all.
bool IsProvisional(const v1::JobRecord& last, const std::vector<Worker*>& workers) {
  return last.fresh_start() == v1::JobRecord::FRESH_START_MEMBERS_MISSING &&
         std::ranges::none_of(workers, [&](const Worker* worker) {
           return worker->join.has_progress() && worker->join.run() == last.run();
         });
}

// With no record, this coordinator is new to a job that may be old: the run of its newest state.
uint64_t ChooseRun(const v1::JobRecord& last, const std::vector<Worker*>& workers) {
  if (last.epoch() > 0) return last.run();
  const Worker* newest = std::ranges::max(workers, {}, [](const Worker* worker) {
    return std::pair(worker->join.has_progress(), worker->join.epoch());
  });
  if (newest->join.run() != 0) return newest->join.run();
  // A process that never heard of a run that it began may begin another, on a later stream.
  return newest->incarnation ^ (uint64_t{newest->join.attempt()} << 32);
}

std::set<const Worker*> ChooseHolders(const v1::JobRecord& last, uint64_t run,
                                      const std::vector<Worker*>& workers, const JobSize& size) {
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
  std::tuple<uint64_t, bool, uint64_t> best;
  for (const Worker* worker : workers) {
    const bool current =
        worker->join.epoch() == latest || held_before.contains(worker->incarnation);
    if (!worker->join.has_progress() || worker->join.run() != run) continue;
    // Where survivors can be left out, a spare may have older state, which is better than none.
    if (!current && size.multiple == 1) continue;
    // One that was evicted may hold a round that the survivors were told had failed.
    const std::tuple claim(current ? latest : worker->join.epoch(), worker->rank.has_value(),
                           worker->join.progress());
    if (claim > best) holders.clear();
    if (claim >= best) holders.insert(worker);
    best = std::max(best, claim);
  }
  return holders;
}

// Puts first those that an epoch should least do without: holders, other survivors, and then the
// rest as they arrived.
//
// Under sharding, each block of `multiple` ranks held one copy of the state. So survivors whose
// block is whole go before those whose block is not, and those are dealt into new blocks that have
// each place filled as far as can be.
void SortByWorth(std::vector<Worker*>& workers, const std::set<const Worker*>& holders,
                 int multiple) {
  enum class Kind { kHolder, kSurvivor, kNewcomer };
  struct Candidate {
    Kind kind;
    bool broken = false;  // Its block is.
    int block = 0;
    int place = 0;
    uint64_t arrival;
    Worker* worker;
  };
  std::vector<Candidate> candidates;
  std::map<std::pair<Kind, int>, int> in_block;
  for (Worker* worker : workers) {
    const bool holds = holders.contains(worker);
    const Kind kind = holds ? Kind::kHolder : worker->rank ? Kind::kSurvivor : Kind::kNewcomer;
    // This coordinator has no rank for a holder that was evicted, or whose epoch it never knew.
    const int rank = worker->rank.value_or(holds ? worker->join.rank() : 0);
    candidates.push_back({kind, false, rank / multiple, rank % multiple, worker->arrival, worker});
    ++in_block[{kind, rank / multiple}];
  }
  const auto order = [](const Candidate& each) {
    return std::tie(each.kind, each.broken, each.block, each.place, each.arrival);
  };
  std::ranges::sort(candidates, {}, order);
  std::map<std::pair<Kind, int>, int> dealt;  // To each place.
  for (Candidate& each : candidates) {
    each.broken = each.kind != Kind::kNewcomer && in_block[{each.kind, each.block}] < multiple;
    if (each.broken) each.block = dealt[{each.kind, each.place}]++;
  }
  std::ranges::sort(candidates, {}, order);
  std::ranges::transform(candidates, workers.begin(), &Candidate::worker);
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
  // Drained survivors stay for one more step if the others that had the state have died.
  const auto has_state = [](const Worker* worker) {
    return worker->rank && worker->join.has_progress();
  };
  const bool others_have_state = std::ranges::any_of(
      chosen, [&](const Worker* worker) { return !worker->drained && has_state(worker); });
  std::erase_if(chosen, [&](const Worker* worker) {
    return worker->drained && (others_have_state || !has_state(worker));
  });
  // Workers may know of later epochs than this coordinator does, and numbers must not repeat.
  uint64_t epoch = last.epoch();
  for (const Worker* worker : chosen) epoch = std::max(epoch, worker->join.epoch());
  v1::JobRecord record;
  record.set_job(last.job());
  *record.mutable_drained_hosts() = last.drained_hosts();
  *record.mutable_drained() = last.drained();
  const v1::JobRecord& known =
      IsProvisional(last, chosen) ? v1::JobRecord::default_instance() : last;
  record.set_run(ChooseRun(known, chosen));
  const std::set<const Worker*> holders = ChooseHolders(known, record.run(), chosen, size);
  if (size.elastic) {
    record.set_min_workers(size.min);
    record.set_max_workers(size.max);
    if (size.multiple > 1) record.set_multiple_of(size.multiple);
    SortByWorth(chosen, holders, size.multiple);
    chosen.resize(size.Fit(static_cast<int>(chosen.size())));
  }
  for (auto& [id, worker] : workers) worker.rank.reset();

  std::map<std::pair<std::string, std::string>, int> places;
  for (Worker* worker : chosen) {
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
  if (record.has_ended_unix_time_us() && !record.has_finished()) {
    return AsError(CheckMember(record.job(), 0, 1));
  }
  if (auto error = size.Check(record.job(), 0)) return error;
  if (record.epoch() == 0 || record.epoch() > 2 * kMaxEpoch) {
    return ArgumentError("its epoch is out of range");
  }
  if (record.has_finished()) return std::nullopt;
  if (record.members_size() < size.min ||
      record.members_size() != size.Fit(record.members_size())) {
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
