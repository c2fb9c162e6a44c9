#include "membership/job_status.h"

#include <algorithm>
#include <vector>

#include "gradcoord/core/text.h"
#include "gradcoord/proto/convert.h"

namespace gradcoord::server {
namespace {

using std::to_string;
using State = Worker::State;

void ReportProcess(const Process& process, v1::MemberStatus& status) {
  status.set_host(process.host);
  status.set_pid(process.pid);
}

void ReportPeer(const Peer& peer, v1::MemberStatus& status) {
  ReportProcess(peer.process, status);
  if (peer.state == Peer::State::kPresent) {
    status.set_state(peer.waiting ? v1::MemberStatus::STATE_WAITING
                                  : v1::MemberStatus::STATE_WORKING);
  } else {
    status.set_state(peer.state == Peer::State::kLeft ? v1::MemberStatus::STATE_LEFT
                                                      : v1::MemberStatus::STATE_LOST);
  }
  if (peer.last_group == nullptr) return;
  status.set_last_group(peer.last_group->name());
  status.set_last_sequence(peer.last_sequence);
  status.set_last_call(peer.last_call);
}

void ReportWorker(const Worker& worker, Time now, v1::MemberStatus& status) {
  if (worker.state == State::kWaiting || worker.state == State::kStray) {
    ReportProcess(worker.process, status);
    status.set_state(worker.state == State::kStray ? v1::MemberStatus::STATE_WORKING
                                                   : v1::MemberStatus::STATE_JOINING);
  }
  status.set_silent_ms(std::chrono::floor<std::chrono::milliseconds>(now - worker.heard).count());
  status.set_drained(worker.drained);
  if (!worker.stream) status.set_state(v1::MemberStatus::STATE_DISCONNECTED);
}

std::vector<int> RanksNotWaiting(const Workers& workers) {
  std::vector<int> ranks;
  auto next = workers.all().begin();
  for (int rank = 0; rank < workers.size().max; ++rank) {
    const bool held = next != workers.all().end() && next->first == static_cast<WorkerId>(rank);
    if (!held || next->second.state != State::kWaiting) ranks.push_back(rank);
    if (held) ++next;
  }
  return ranks;
}

}  // namespace

std::string WaitingFor(const Job& job, Time now) {
  if (!job.context().has_lease) {
    const std::string& why = job.context().lease_trouble;
    return "its coordinator to renew its lease" + (why.empty() ? "" : ": " + why);
  }
  if (job.record().failure()) return "its coordinator's store: " + job.record().failure()->message;
  const Recovery* recovery = job.epoch().recovery();
  if (recovery && !recovery->owing().empty()) {
    const std::vector<int> owing(recovery->owing().begin(), recovery->owing().end());
    return "its members to reconnect (" + FormatRanks(owing) + ")";
  }
  if (recovery || !job.epoch().announced()) return "its coordinator's store";
  const JobSize& size = job.size();
  const Workers& workers = job.workers();
  if (!size.elastic) {
    const std::vector<int> missing = RanksNotWaiting(workers);
    return missing.empty() ? "a rank to reconnect" : FormatRanks(missing);
  }
  const int count = workers.Usable(State::kWaiting) + workers.Usable(State::kMember);
  const int away = job.epoch().get() ? 0 : workers.Count(State::kStray) + job.past().Missing(now);
  if (away > 0) return FormatCount(away, "member") + " from before its coordinator's restart";
  if (count < size.smallest()) {
    return FormatCount(size.smallest() - count, "more worker") + ": it has " + to_string(count) +
           ", and min_workers=" + to_string(size.min) + size.MultipleInWords();
  }
  if (workers.Count(State::kMember) == 0) return "any more workers that are starting";
  if (const Epoch& epoch = *job.epoch().get(); epoch.over()) {
    return "its members to rejoin (" + FormatRanks(epoch.roster().Ranks(Peer::State::kPresent)) +
           ")";
  }
  if (size.Fit(count) > workers.ranked() || workers.Draining())
    return "its members to finish a step";
  const std::string spares = size.MultipleInWords() + ", and the rest are spares";
  if (workers.ranked() >= size.largest()) {
    return "a member to go: it has max_workers=" + to_string(size.max) + spares;
  }
  return "a member to go, or " + FormatCount(size.multiple - count % size.multiple, "worker") +
         " to come: it has " + FormatCount(workers.ranked(), "member") + spares;
}

void ReportJob(const Job& job, bool all_stacks, Time now, size_t& room, v1::JobStatus& status) {
  const JobSize& size = job.size();
  const Workers& workers = job.workers();
  const Epoch* epoch = job.epoch().get();
  const bool recovering = job.epoch().recovery() != nullptr;
  status.set_name(job.name());
  status.set_world_size(size.elastic ? job.record().get().members_size() : size.max);
  status.set_epoch(job.epoch().number());
  status.set_min_workers(size.elastic ? size.min : 0);
  status.set_max_workers(size.elastic ? size.max : 0);
  const Error* failure = epoch ? epoch->failure() : nullptr;
  if (failure != nullptr) proto::Encode(*failure, *status.mutable_failure());
  const bool forming = !job.epoch().announced() ||
                       (size.elastic && workers.Count(State::kMember) == 0 && !job.over()) ||
                       (workers.Count(State::kWaiting) > 0 && (!size.elastic || epoch->over()));
  status.set_state(recovering           ? v1::JobStatus::STATE_RECOVERING
                   : forming            ? v1::JobStatus::STATE_FORMING
                   : failure != nullptr ? v1::JobStatus::STATE_FAILED
                                        : v1::JobStatus::STATE_RUNNING);
  if (recovering || forming) status.set_waiting_for(WaitingFor(job, now));

  *status.mutable_history() = job.history().get();
  *status.mutable_drained_hosts() = job.record().get().drained_hosts();
  if (epoch && !recovering) epoch->ReportProgress(all_stacks, now, room, status);

  std::vector<const Worker*> by_rank(status.world_size());
  for (const auto& [id, worker] : workers.all()) {
    if (worker.state == State::kLeaving) continue;
    if (!size.elastic || worker.rank) by_rank[size.elastic ? *worker.rank : id] = &worker;
  }
  for (int rank = 0; rank < status.world_size(); ++rank) {
    const Worker* worker = by_rank[rank];
    if (worker == nullptr && !epoch) continue;
    if (room == 0) return status.set_truncated(true);
    v1::MemberStatus& member = *status.add_members();
    member.set_rank(rank);
    if (worker == nullptr || worker->state == State::kMember) {
      ReportPeer(epoch->roster()[rank], member);
      epoch->roster().reports.Tell(rank, now, member);
      epoch->roster().pace.Tell(rank, member);
    }
    if (worker != nullptr) ReportWorker(*worker, now, member);
    room -= std::min(room, member.ByteSizeLong());
  }
  for (const auto& [id, worker] : workers.all()) {
    const bool unranked = worker.state == State::kWaiting || worker.state == State::kStray;
    if (!size.elastic || !unranked) continue;
    if (room == 0) return status.set_truncated(true);
    ReportWorker(worker, now, *status.add_unranked());
    room -= std::min(room, status.unranked().rbegin()->ByteSizeLong());
  }
  if (epoch) epoch->ReportGroups(now, room, status);
}

}  // namespace gradcoord::server
