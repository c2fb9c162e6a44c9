#include "job.h"

#include <algorithm>
#include <utility>

#include "gradcoord/core/text.h"

namespace gradcoord::server {
namespace {

using std::to_string;

// A Join and its stream's end this close together had both waited for a coordinator that paused.
constexpr Time kBacklog = std::chrono::milliseconds(5);

JobSize SizeOf(const v1::Join& join) {
  return JobSize::Of(join.world_size(), join.min_workers(), join.max_workers());
}

// In an elastic job a Join has no rank.
std::vector<int> RanksOf(const v1::Join& join) {
  return SizeOf(join).elastic ? std::vector<int>() : std::vector{join.rank()};
}

std::string Claimant(const v1::Join& join) {
  return (SizeOf(join).elastic ? "a worker" : "rank " + to_string(join.rank())) + " (" +
         Process{join.host(), join.pid()}.ToString() + ")";
}

}  // namespace

Job::Job(const std::string& name, JobSize size, const Office& office, Streams& streams,
         Budget& budget)
    : size_(size),
      office_(office),
      config_(office.config),
      streams_(streams),
      budget_(config_.max_job_bytes, "--max-job-bytes", &budget),
      record_size_(name) {
  record_.set_job(name);
}

SeatId Job::SeatOf(const v1::Join& join) const {
  return size_.elastic ? join.incarnation() : static_cast<SeatId>(join.rank());
}

std::optional<Error> Job::Join(StreamId stream, const v1::Join& join, Time now) {
  // The members of a job that was taken over are overdue only once the coordinator can be reached.
  if (!std::exchange(contacted_, true)) {
    for (auto& [id, seat] : seats_) seat.heard = now;
  }
  if (auto error = CheckClaim(join)) return error;
  Seat& seat = Sit(stream, join, now);
  if (seat.state == State::kMember && recovery_) {
    SendPulse(seat);
    Recall(seat);
  } else if (seat.state == State::kMember && (seat.resumes || join.epoch() < epoch_->number())) {
    SendPulse(seat);
    if (announced_) Attach(seat);
  } else {
    if (seat.state == State::kMember) Rejoin(seat, now);
    SendPulse(seat);
  }
  Advance(now);
  return std::nullopt;
}

void Job::OnMessage(SeatId id, const v1::WorkerMessage& message, Time now) {
  Seat& seat = seats_.at(id);
  seat.heard = now;
  if (message.has_replay() || message.has_receipt()) seat.knocked.reset();
  if (message.has_heartbeat()) return SendPulse(seat);
  if (seat.state == State::kMember && recovery_) {
    // The member repeats its call when it is told that the epoch goes on.
    if (message.has_replay()) OnReplay(id, message.replay(), now);
    return;
  }
  const int rank = seat.rank.value_or(0);
  const auto current = [&](uint64_t epoch) {
    return seat.state == State::kMember && announced_ && epoch == epoch_->number();
  };
  switch (message.body_case()) {
    case v1::WorkerMessage::kContribution: {
      const v1::RoundId& round = message.contribution().round();
      if (!current(round.epoch())) {
        return streams_.Send(*seat.stream, ErrorResult(round, StaleEpoch(id, round.epoch())));
      }
      // An epoch is not ended for newcomers while the next could not form.
      const bool can_form = office_.has_lease && !store_failure_;
      epoch_->roster().turnover().newcomers = can_form ? Newcomers() : 0;
      return epoch_->Contribute(rank, message.contribution(), now);
    }
    case v1::WorkerMessage::kShardSums:
      if (!current(message.shard_sums().round().epoch())) return;
      return epoch_->AddShardSums(rank, message.shard_sums(), now);
    case v1::WorkerMessage::kKeyRequest: {
      const v1::KeyRequest& request = message.key_request();
      if (current(request.epoch())) return epoch_->HandleKey(rank, request);
      return streams_.Send(*seat.stream, KeyError(request.id(), StaleEpoch(id, request.epoch())));
    }
    case v1::WorkerMessage::kLeave:
      return OnLeave(id, message.leave().unfinished(), now);
    case v1::WorkerMessage::kReceipt:
      return OnReceipt(seat, message.receipt().id());
    default:
      return;
  }
}

void Job::OnStreamGone(SeatId id, Time now) {
  Seat& seat = seats_.at(id);
  seat.stream.reset();
  seat.heard = now;
  seat.searching = seat.knocked && now - *seat.knocked < kBacklog;
  if (seat.state == State::kMember) epoch_->roster()[*seat.rank].stream.reset();
}

void Job::Tick(Time now) {
  waiting_for_.clear();
  if (contacted_ && !seats_.empty()) last_attended_ = now;
  if (!office_.has_lease) {
    SeekLeader(now);
  } else if (now - last_attended_ >= config_.abandon_timeout && !over_) {
    while (!seats_.empty()) Vacate(seats_.begin()->first, std::nullopt);
    streams_.Warn("job " + Quote(name()) + " is abandoned: nobody has come for " +
                  FormatDuration(config_.abandon_timeout));
    recovery_.reset();
    abandoned_ = true;
  } else if (contacted_) {
    WatchSeats(now);
  }
  if (epoch_ && !recovery_) epoch_->Tick(now);
  ReleaseLeavers(now);
  Advance(now);
}

void Job::AbandonIfEmpty(Time now) {
  if (!seats_.empty()) return;
  abandoned_ = true;
  Advance(now);
}

std::optional<Error> Job::CheckClaim(const v1::Join& join) const {
  const auto found = SizeOf(join) == size_ ? seats_.find(SeatOf(join)) : seats_.end();
  const Seat* seat = found == seats_.end() ? nullptr : &found->second;
  const bool own = seat != nullptr && seat->incarnation == join.incarnation();
  if (own && join.attempt() < seat->attempt) {
    return Error{ErrorKind::kUnavailable, "a newer stream took over"};
  }
  if (own && seat->state == State::kLeaving && join.resume()) return std::nullopt;
  if (join.resume() && !(own && seat->state == State::kMember && announced_ &&
                         join.epoch() == epoch_->number() && (!recovery_ || join.replays()))) {
    return NotAMember(join);
  }
  if (finished_ && join.run() == run()) return JobFinished(name());
  if (over_ || (own && seat->state == State::kLeaving)) {
    return Error{ErrorKind::kUnavailable, "an earlier job " + Quote(name()) + " is still ending"};
  }
  if (SizeOf(join) != size_) return WrongSize(join);
  if (seat == nullptr) return CheckRoom(join);
  if (own) return std::nullopt;
  const std::string held = "rank " + to_string(join.rank()) + " of job " + Quote(name()) +
                           " is already held (" + seat->process.ToString() + ")";
  if (!seat->stream || seat->state == State::kLeaving) {
    return Error{ErrorKind::kUnavailable, held + " by a process that may reconnect", {join.rank()}};
  }
  return Error{ErrorKind::kJoin,
               held + ", so a second claim (" + Process{join.host(), join.pid()}.ToString() +
                   ") is refused. Give each process its own rank, and different runs different "
                   "job names.",
               {join.rank()}};
}

std::optional<Error> Job::CheckRoom(const v1::Join& join) const {
  if (seats_.size() >= 2 * static_cast<size_t>(size_.max) + kSpares) {
    return Error{ErrorKind::kJoin, "job " + Quote(name()) + " has no room for another spare: " +
                                       to_string(seats_.size()) + " workers have joined it"};
  }
  // An epoch that cannot be stored would never start, so the worker is refused before it waits.
  const size_t bytes = record_size_.With({join.host(), join.machine()}, size_.min);
  if (!office_.max_record_bytes || bytes <= *office_.max_record_bytes) return std::nullopt;
  return Error{ErrorKind::kJoin,
               "job " + Quote(name()) + " is too large for the coordinator's store: with " +
                   Claimant(join) + " its record could take " + to_string(bytes) +
                   " bytes, and the limit is " + to_string(*office_.max_record_bytes) +
                   ". Use fewer workers, more of them on each host, or a coordinator with "
                   "--state-dir.",
               RanksOf(join)};
}

Error Job::WrongSize(const v1::Join& join) const {
  std::string message = Claimant(join) + " gave " + SizeOf(join).ToString() + ", but job " +
                        Quote(name()) + " has " + size_.ToString();
  // Its members may all have died while there was no coordinator.
  if (recovery_ || seats_.empty()) return {ErrorKind::kUnavailable, message, RanksOf(join)};
  const auto& [id, other] = *seats_.begin();
  message += ", as given by " + (size_.elastic ? "another" : "rank " + to_string(id)) + " (" +
             other.process.ToString() +
             "). Start every rank with the same size, and give different runs different job names.";
  return {ErrorKind::kJoin, std::move(message), RanksOf(join)};
}

Seat& Job::Sit(StreamId stream, const v1::Join& join, Time now) {
  const auto [entry, added] = seats_.try_emplace(SeatOf(join));
  Seat& seat = entry->second;
  if (added) {
    seat = {.incarnation = join.incarnation(),
            .process = {join.host(), join.pid()},
            .machine = join.machine(),
            .arrival = ++arrivals_};
    record_size_.Add({seat.process.host, seat.machine});
    ++Count(State::kWaiting);
    last_arrival_ = now;
  }
  if (seat.stream && *seat.stream != stream) {
    streams_.Dismiss(*seat.stream, Error{ErrorKind::kUnavailable, "a newer stream took over"});
  }
  const bool retries = office_.leadership && join.attempt() > 1;
  if (seat.stream != stream) seat.knocked = retries ? std::optional(now) : std::nullopt;
  seat.attempt = join.attempt();
  seat.known_epoch = join.epoch();
  seat.run = join.run();
  seat.progress = join.has_progress() ? std::optional(join.progress()) : std::nullopt;
  seat.resumes = join.resume();
  seat.replays = join.replays();
  seat.network = join.network();
  seat.stream = stream;
  seat.heard = last_attended_ = now;
  streams_.Bind(stream, {this, entry->first});
  return seat;
}

void Job::Attach(Seat& seat) {
  auto message = NewMessage();
  v1::Joined& joined = *message->mutable_joined();
  joined.set_epoch(epoch_->number());
  joined.set_ranks_on_machine(seat.ranks_on_machine);
  joined.set_ranks_on_host(seat.ranks_on_host);
  joined.set_rank(*seat.rank);
  joined.set_world_size(record_.members_size());
  joined.set_run(record_.run());
  *joined.mutable_holders() = record_.holders();
  joined.set_progress(record_.progress());
  joined.set_committed_rounds(record_.committed_rounds());
  if (!hosts_.hosts().empty()) *joined.mutable_hosts() = hosts_;
  streams_.Send(*seat.stream, std::move(message));
  seat.receipt_asked.reset();
  seat.caught_up = !seat.resumes;
  epoch_->Attach(*seat.rank, *seat.stream);
}

void Job::Rejoin(Seat& seat, Time now) {
  const int rank = *seat.rank;
  StepOut(seat, Peer::State::kRejoining, State::kWaiting);
  const Roster& roster = epoch_->roster();
  // After a boundary the others may still be finishing their step, and an alarm would abort it.
  if (roster.turnover().ending) return epoch_->Leave(rank, now);
  epoch_->Fail({ErrorKind::kMembershipChanged,
                EpochIsOver() + roster.Name(rank) + " called rejoin. Call rejoin too." +
                    roster.EarlierFailure(rank),
                {rank}},
               now);
}

void Job::SendPulse(const Seat& seat) {
  auto message = NewMessage();
  v1::Pulse& pulse = *message->mutable_pulse();
  pulse.set_heartbeat_interval_us(
      std::min<Time>(config_.silence_timeout / 5, std::chrono::seconds(1)).count());
  pulse.set_silence_timeout_us(config_.silence_timeout.count());
  if (office_.leadership) *pulse.mutable_leadership() = *office_.leadership;
  pulse.set_newcomers(Newcomers());
  if (seat.state == State::kWaiting || !announced_ || (recovery_ && !seat.resumes)) {
    // Every heartbeat asks, so a large job looks only once a tick.
    constexpr int kAlwaysSearched = 256;
    if (size_.max <= kAlwaysSearched || waiting_for_.empty()) waiting_for_ = WaitingFor();
    pulse.set_waiting_for(waiting_for_);
  }
  streams_.Send(*seat.stream, std::move(message));
}

Error Job::StaleEpoch(SeatId id, uint64_t epoch) const {
  const Seat& seat = seats_.at(id);
  const std::optional<int> rank = size_.elastic ? seat.rank : static_cast<int>(id);
  return {ErrorKind::kMembershipChanged,
          (rank ? "rank " + to_string(*rank) : "this worker") + " is not in epoch " +
              to_string(epoch) + " of job " + Quote(name()) +
              ". Groups and layouts end with their epoch; make them again.",
          rank ? std::vector{*rank} : std::vector<int>()};
}

Error NotAMember(const v1::Join& join) {
  return {ErrorKind::kMembershipChanged,
          Claimant(join) + " is no longer in epoch " + to_string(join.epoch()) + " of job " +
              Quote(join.job()) +
              ": it was out of reach for too long, or the coordinator was restarted. Call rejoin.",
          RanksOf(join)};
}

Error JobFinished(const std::string& job) {
  return {ErrorKind::kFinished, "job " + Quote(job) + " has finished, and needs no more workers"};
}

}  // namespace gradcoord::server
