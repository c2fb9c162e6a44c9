#include "membership/current_epoch.h"

#include <algorithm>
#include <set>
#include <utility>

#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "gradcoord/proto/convert.h"
#include "gradcoord/proto/hosts.h"
#include "membership/refusals.h"
#include "progress/hold_up.h"

namespace gradcoord::server {

using std::to_string;
using State = Worker::State;

void CurrentEpoch::Form() {
  workers_.ChooseMembers(epoch_ ? epoch_->rounds() : 0);
  SampleHosts();
  MakeEpoch();
  history_.OnEpoch(number(), epoch_->roster().size());
  formed_version_ = record_.version();
  announced_ = false;
}

void CurrentEpoch::AnnounceIfStored() {
  if (announced_ || !record_.Stored(formed_version_)) return;
  announced_ = true;
  for (auto& [id, worker] : workers_.all()) {
    if (worker.state == State::kMember && worker.stream) Attach(worker);
  }
  context_.streams.Info("job " + Quote(record_.job()) + " formed epoch " + to_string(number()) +
                        " with world_size=" + to_string(epoch_->roster().size()));
  context_.streams.Report({Event::Kind::kEpochFormed, record_.job(), number()});
}

void CurrentEpoch::Restore(Time now) {
  workers_.Restore(now);
  MakeEpoch();
  const std::vector<int> present = epoch_->roster().Ranks(Peer::State::kPresent);
  if (present.empty()) return;
  recovery_ = std::make_unique<Recovery>(epoch_->roster().size(),
                                         std::set(present.begin(), present.end()), budget_);
  context_.streams.Info("job " + Quote(record_.job()) + " was taken over in epoch " +
                        to_string(number()));
}

// Evictions must be stored first. Otherwise a later leader could take from an evicted member the
// result of a round that this one is about to fail.
void CurrentEpoch::FinishRecoveryIfDue(Time now) {
  if (!recovery_ || !recovery_->owing().empty() || !record_.stored()) return;
  const std::unique_ptr<Recovery> recovery = std::move(recovery_);
  const Roster& roster = epoch_->roster();
  const std::vector<int> lost = roster.Ranks(Peer::State::kLost);
  if (!lost.empty()) recovery->Fail(roster.EpochOver(lost, "was lost. Call rejoin."));
  if (auto error = epoch_->Restore(*recovery, now)) {
    const std::string why = "a new coordinator could not rebuild it (" + error->message + ")";
    recovery->Fail(roster.EpochOver({}, why + ". Call rejoin."));
  }
  if (recovery->failure()) epoch_->Fail(*recovery->failure(), now);
  SampleHosts();
  for (auto& [id, worker] : workers_.all()) {
    if (worker.state == State::kMember) RejoinIfAsked(worker, now);
    if (worker.state == State::kMember && worker.stream) Attach(worker);
  }
  if (epoch_->failure() == nullptr) {
    context_.streams.Info("job " + Quote(record_.job()) + " goes on in epoch " +
                          to_string(number()));
  }
}

void CurrentEpoch::RejoinIfAsked(Worker& member, Time now) {
  if (recovery_ || member.join.resume() || member.join.epoch() < number()) return;
  TakeOut(member, Peer::State::kRejoining, State::kWaiting);
  // After a boundary the others may still be finishing their step, and an alarm would abort it.
  if (epoch_->roster().turnover.ending) return epoch_->Leave(*member.rank, now);
  epoch_->Fail(epoch_->roster().EpochOver({*member.rank}, "called rejoin. Call rejoin too."), now);
}

void CurrentEpoch::Resume(Worker& member) {
  if (!recovery_) {
    if (announced_) Attach(member);
  } else if (member.join.epoch() != number()) {
    // It had not heard of the epoch. But its Join may be old, and a deposed leader may tell it
    // until it has met this one. No leaver waits for a receipt of this number.
    context_.streams.SendNew(*member.stream).mutable_receipt()->set_id(UINT64_MAX);
  } else {
    recovery_->Restart(*member.rank);
    context_.streams.SendNew(*member.stream).mutable_recall();
  }
}

void CurrentEpoch::OnRecovering(WorkerId member, const v1::WorkerMessage& message, Time now) {
  const int rank = *workers_[member].rank;
  if (message.has_receipt() && workers_[member].join.epoch() != number()) recovery_->Excuse(rank);
  if (!message.has_replay()) return;
  if (auto error = recovery_->Add(rank, message.replay())) {
    const std::string what =
        "could not replay what it knew to a new coordinator (" + error->message + ")";
    Evict({.what = what, .remedy = "It can rejoin", .ids = {member}}, now);
  }
}

void CurrentEpoch::OnCall(WorkerId id, const Worker& worker, const v1::WorkerMessage& message,
                          Time now) {
  if (message.has_contribution()) {
    const v1::RoundId& round = message.contribution().round();
    if (!Has(worker, round.epoch())) {
      return context_.streams.Send(*worker.stream,
                                   ErrorResult(round, StaleEpoch(id, round.epoch())));
    }
    // An epoch is not ended for newcomers while the next could not form.
    epoch_->roster().turnover.newcomers = record_.writable() ? workers_.Newcomers() : 0;
    epoch_->roster().turnover.draining = record_.writable() && workers_.Draining();
    epoch_->Contribute(*worker.rank, message.contribution(), now);
  } else if (message.has_shard_sums()) {
    if (!Has(worker, message.shard_sums().round().epoch())) return;
    epoch_->AddShardSums(*worker.rank, message.shard_sums(), now);
  } else if (message.has_key_request()) {
    const v1::KeyRequest& request = message.key_request();
    if (Has(worker, request.epoch())) return epoch_->HandleKey(*worker.rank, request);
    context_.streams.Send(*worker.stream, KeyReply(request.id(), StaleEpoch(id, request.epoch())));
  }
}

void CurrentEpoch::OnHeartbeat(const Worker& worker, const v1::Heartbeat& heartbeat, Time now) {
  if (!Has(worker, number())) return;
  epoch_->roster().reports.OnHeartbeat(*worker.rank, number(), heartbeat, now);
}

bool CurrentEpoch::WantsStack(const Worker& worker) const {
  return Has(worker, number()) && epoch_->roster().reports[*worker.rank].stack_asked_at;
}

void CurrentEpoch::Leave(Worker& member, const v1::Leave& leave, Time now) {
  TakeOut(member, Peer::State::kLeft, State::kLeaving);
  if (auto error = leave.has_failure() ? Blame(*member.rank, leave.failure(), now) : std::nullopt) {
    return epoch_->Fail(*std::move(error), now);
  }
  if (workers_.size().elastic && !member.finished && !epoch_->roster().turnover.ending) {
    return epoch_->Fail(
        epoch_->roster().EpochOver({*member.rank}, "left. Call rejoin to go on without it."), now);
  }
  epoch_->Leave(*member.rank, now);
}

// The error with which a rank's last failure ends the epoch, unless it only follows from another.
std::optional<Error> CurrentEpoch::Blame(int rank, const v1::Failure& failure, Time now) {
  const Roster& roster = epoch_->roster();
  const bool has_kind = failure.kind() != v1::ERROR_KIND_UNSPECIFIED;
  if (has_kind && history_.OnEcho(static_cast<ErrorKind>(failure.kind()))) return std::nullopt;
  std::string reason = Printable(failure.reason(), limits::kReasonBytes);
  if (reason.ends_with('.')) reason.pop_back();
  Error error = roster.EpochOver({rank}, reason + ". Its own log should have more.");
  if (failure.source() == v1::Failure::SOURCE_OWN) {
    if (epoch_->failure() != nullptr) {
      context_.streams.Warn(error.message);
      history_.OnError(error, roster);
    }
    return error;
  }
  if (failure.source() == v1::Failure::SOURCE_ENGINE_TIMEOUT) {
    const std::vector<int> others = roster.Ranks(Peer::State::kPresent);
    if (auto stall = ExplainEngineTimeout({&rank, 1}, others, roster, now)) return stall;
  }
  history_.OnSymptom(error, roster);
  return std::nullopt;
}

void CurrentEpoch::Evict(const Eviction& eviction, Time now) {
  if (eviction.ids.empty()) return;
  const std::string what =
      std::string(eviction.what) + (eviction.limit ? " " + FormatDuration(*eviction.limit) : "");
  std::vector<int> ranks;
  for (const WorkerId id : eviction.ids) {
    if (workers_[id].state == State::kMember) ranks.push_back(*workers_[id].rank);
  }
  std::ranges::sort(ranks);
  Error error;
  if (!ranks.empty()) {
    const std::string seen = recovery_ ? "" : epoch_->roster().LastSeen(ranks[0]) + " ";
    const char* others = workers_.size().elastic ? "; the others can rejoin without it."
                                                 : "; once it is restarted, the others can rejoin.";
    error = epoch_->roster().EpochOver(ranks,
                                       what + ". " + seen + std::string(eviction.remedy) + others);
  }
  for (const WorkerId id : eviction.ids) {
    Worker& worker = workers_[id];
    const bool member = worker.state == State::kMember;
    if (member) TakeOut(worker, Peer::State::kLost, State::kWaiting);
    if (member && recovery_) recovery_->Excuse(*worker.rank);
    workers_.Remove(id, member ? error : Error{ErrorKind::kUnavailable, "this rank " + what});
  }
  if (ranks.empty()) return;
  if (recovery_) return recovery_->Fail(std::move(error));
  if (epoch_->failure() != nullptr) {
    context_.streams.Warn(error.message);
    history_.OnError(error, epoch_->roster());
  }
  epoch_->Fail(std::move(error), now);
}

void CurrentEpoch::Tick(Time now) {
  if (!epoch_ || recovery_) return;
  const std::vector<int> hung = epoch_->Tick(now);
  if (!workers_.size().elastic || !context_.has_lease) return;
  // The next epoch would otherwise wait for them to rejoin.
  Eviction eviction{.what = "hangs", .remedy = "Stop its process"};
  for (const int rank : hung) eviction.ids.push_back(record_.get().members(rank).incarnation());
  Evict(eviction, now);
}

void CurrentEpoch::MakeEpoch() {
  const v1::JobRecord& record = record_.get();
  epoch_ = std::make_unique<Epoch>(Roster(record, context_.streams, history_, budget_),
                                   context_.config, budget_);
  ranks_at_place_.clear();
  ranks_on_machine_.clear();
  for (const v1::JobRecord::Member& member : record.members()) {
    ++ranks_at_place_[member.place()];
    ++ranks_on_machine_[record.places(static_cast<int>(member.place())).machine()];
  }
}

void CurrentEpoch::SampleHosts() {
  std::vector<std::string> networks;
  for (const auto& [id, worker] : workers_.all()) {
    if (worker.rank) networks.push_back(worker.join.network());
  }
  hosts_ = proto::SampleHosts(networks);
}

void CurrentEpoch::Attach(Worker& member) {
  const v1::JobRecord& record = record_.get();
  v1::Joined& joined = *context_.streams.SendNew(*member.stream).mutable_joined();
  joined.set_epoch(number());
  joined.set_ranks_on_machine(ranks_on_machine_[member.machine]);
  joined.set_ranks_on_host(ranks_at_place_[record.members(*member.rank).place()]);
  joined.set_rank(*member.rank);
  joined.set_world_size(record.members_size());
  joined.set_run(record.run());
  *joined.mutable_holders() = record.holders();
  joined.set_progress(record.progress());
  joined.set_committed_rounds(record.committed_rounds());
  if (const auto refusal = NoFreshStart(record.job(), record.fresh_start(), context_.config)) {
    proto::Encode(*refusal, *joined.mutable_no_fresh_start());
  }
  if (!hosts_.hosts().empty()) *joined.mutable_hosts() = hosts_;
  member.receipt_asked.reset();
  member.caught_up = !member.join.resume();
  epoch_->Attach(*member.rank, *member.stream);
}

void CurrentEpoch::TakeOut(Worker& member, Peer::State peer, State state) {
  workers_.SetState(member, state);
  epoch_->roster()[*member.rank].state = peer;
  epoch_->roster()[*member.rank].stream.reset();
}

Error CurrentEpoch::StaleEpoch(WorkerId id, uint64_t number) const {
  if (workers_[id].state == State::kStray) return NotAMember(workers_[id].join, context_);
  const std::optional<int> rank =
      workers_.size().elastic ? workers_[id].rank : static_cast<int>(id);
  return {ErrorKind::kMembershipChanged,
          (rank ? "rank " + to_string(*rank) : "this worker") + " is not in epoch " +
              to_string(number) + " of job " + Quote(record_.job()) +
              ". Groups and layouts end with their epoch; make them again.",
          rank ? std::vector{*rank} : std::vector<int>()};
}

}  // namespace gradcoord::server
