#include "job.h"

#include <algorithm>
#include <utility>

#include "gradcoord/core/text.h"

namespace gradcoord::server {
namespace {

using std::to_string;

}  // namespace

Job::Job(std::string name, int world_size, const Config& config, Streams& streams, Budget& budget)
    : name_(std::move(name)),
      world_size_(world_size),
      config_(config),
      streams_(streams),
      budget_(config.max_job_bytes, "--max-job-bytes", &budget) {}

std::optional<Error> Job::Join(StreamId stream, const v1::Join& join, Time now) {
  if (auto error = CheckClaim(join)) return error;
  const int rank = join.rank();
  const auto [entry, added] = seats_.try_emplace(rank);
  Seat& seat = entry->second;
  if (added) {
    seat = {.incarnation = join.incarnation(),
            .process = {join.host(), join.pid()},
            .machine = join.machine()};
    ++joining_;
  }
  if (seat.stream && *seat.stream != stream) {
    streams_.Dismiss(*seat.stream, Error{ErrorKind::kUnavailable, "a newer stream took over"});
  }
  seat.attempt = join.attempt();
  seat.known_epoch = join.epoch();
  seat.stream = stream;
  seat.heard = now;
  streams_.Bind(stream, {this, rank});

  if (seat.in_epoch && (join.resume() || join.epoch() < epoch_->number())) {
    SendPulse(seat);
    SendJoined(seat);
    epoch_->Attach(rank, stream);
    return std::nullopt;
  }
  if (seat.in_epoch) {
    StepOut(rank, Peer::State::kRejoining);
    const Roster& roster = epoch_->roster();
    epoch_->Fail({ErrorKind::kMembershipChanged,
                  "epoch " + to_string(epoch_->number()) + " of job " + Quote(name_) +
                      " is over: " + roster.Name(rank) + " called rejoin. Call rejoin too." +
                      roster.EarlierFailure(rank),
                  {rank}},
                 now);
  }
  SendPulse(seat);
  FormIfComplete();
  return std::nullopt;
}

void Job::OnMessage(int rank, const v1::WorkerMessage& message, Time now) {
  Seat& seat = seats_.at(rank);
  seat.heard = now;
  const auto current = [&](uint64_t epoch) { return seat.in_epoch && epoch == epoch_->number(); };
  switch (message.body_case()) {
    case v1::WorkerMessage::kContribution: {
      const v1::RoundId& round = message.contribution().round();
      if (current(round.epoch())) return epoch_->Contribute(rank, message.contribution(), now);
      return streams_.Send(*seat.stream, ErrorResult(round, StaleEpoch(rank, round.epoch())));
    }
    case v1::WorkerMessage::kShardSums:
      if (!current(message.shard_sums().round().epoch())) return;
      return epoch_->AddShardSums(rank, message.shard_sums(), now);
    case v1::WorkerMessage::kKeyRequest: {
      const v1::KeyRequest& request = message.key_request();
      if (current(request.epoch())) return epoch_->HandleKey(rank, request);
      return streams_.Send(*seat.stream, KeyError(request.id(), StaleEpoch(rank, request.epoch())));
    }
    case v1::WorkerMessage::kLeave: {
      const bool was_in_epoch = seat.in_epoch;
      Vacate(rank, Peer::State::kLeft, std::nullopt);
      if (was_in_epoch) epoch_->Leave(rank, now);
      return;
    }
    default:
      return SendPulse(seat);
  }
}

void Job::OnStreamGone(int rank, Time now) {
  Seat& seat = seats_.at(rank);
  seat.stream.reset();
  seat.heard = now;
  if (seat.in_epoch) epoch_->roster()[rank].stream.reset();
}

void Job::Tick(Time now) {
  waiting_for_.clear();
  std::vector<int> closed;
  std::vector<int> silent;
  for (const auto& [rank, seat] : seats_) {
    if (!seat.stream && now - seat.heard >= config_.grace) closed.push_back(rank);
    if (seat.stream && now - seat.heard >= config_.silence_timeout) silent.push_back(rank);
  }
  if (!closed.empty()) {
    Evict(closed, "died or lost the connection", "Its own log should say why", now);
  }
  if (!silent.empty()) {
    Evict(silent, "sent nothing for " + FormatDuration(config_.silence_timeout),
          "Check whether its process is stopped or its machine cut off", now);
  }
  if (epoch_) epoch_->Tick(now);
}

std::optional<Error> Job::CheckClaim(const v1::Join& join) const {
  const auto found = seats_.find(join.rank());
  const Seat* seat = found == seats_.end() ? nullptr : &found->second;
  const bool own = seat != nullptr && seat->incarnation == join.incarnation();
  if (own && join.attempt() < seat->attempt) {
    return Error{ErrorKind::kUnavailable, "a newer stream took over"};
  }
  if (join.resume() && !(own && seat->in_epoch && join.epoch() == epoch_->number())) {
    return NotAMember(join);
  }
  const std::string rank = "rank " + to_string(join.rank());
  const std::string claimant = Process{join.host(), join.pid()}.ToString();
  if (join.world_size() != world_size_) {
    const auto& [other_rank, other] = *seats_.begin();
    return Error{ErrorKind::kJoin,
                 rank + " (" + claimant + ") gave world_size=" + to_string(join.world_size()) +
                     ", but job " + Quote(name_) + " has world_size=" + to_string(world_size_) +
                     ", as given by rank " + to_string(other_rank) + " (" +
                     other.process.ToString() +
                     "). Start every rank with the same size, and give different runs different "
                     "job names.",
                 {join.rank()}};
  }
  if (seat == nullptr || own) return std::nullopt;
  const std::string held =
      rank + " of job " + Quote(name_) + " is already held (" + seat->process.ToString() + ")";
  if (!seat->stream) {
    return Error{ErrorKind::kUnavailable, held + " by a process that may reconnect", {join.rank()}};
  }
  return Error{ErrorKind::kJoin,
               held + ", so a second claim (" + claimant +
                   ") is refused. Give each process its own rank, and different runs different "
                   "job names.",
               {join.rank()}};
}

void Job::FormIfComplete() {
  const auto connected = [](const auto& entry) { return entry.second.stream.has_value(); };
  if (joining_ < world_size_ || !std::all_of(seats_.begin(), seats_.end(), connected)) return;

  // Workers may know of later epochs than this coordinator does, and numbers must not repeat.
  uint64_t last = epoch_ ? epoch_->number() : 0;
  std::vector<Peer> peers;
  std::map<std::string, int> on_machine;
  std::map<std::pair<std::string, std::string>, int> on_host;
  for (const auto& [rank, seat] : seats_) {
    last = std::max(last, seat.known_epoch);
    peers.push_back({seat.process, seat.stream});
    ++on_machine[seat.machine];
    ++on_host[{seat.machine, seat.process.host}];
  }
  epoch_ = std::make_unique<Epoch>(Roster(name_, last + 1, std::move(peers), streams_), config_,
                                   budget_);
  joining_ = 0;
  for (auto& [rank, seat] : seats_) {
    seat.in_epoch = true;
    seat.ranks_on_machine = on_machine[seat.machine];
    seat.ranks_on_host = on_host[{seat.machine, seat.process.host}];
    SendJoined(seat);
  }
  streams_.Info("job " + Quote(name_) + " formed epoch " + to_string(epoch_->number()) +
                " with world_size=" + to_string(world_size_));
}

void Job::SendJoined(const Seat& seat) {
  auto message = NewMessage();
  message->mutable_joined()->set_epoch(epoch_->number());
  message->mutable_joined()->set_ranks_on_machine(seat.ranks_on_machine);
  message->mutable_joined()->set_ranks_on_host(seat.ranks_on_host);
  streams_.Send(*seat.stream, std::move(message));
}

void Job::SendPulse(const Seat& seat) {
  auto message = NewMessage();
  v1::Pulse& pulse = *message->mutable_pulse();
  pulse.set_heartbeat_interval_us(
      std::min<Time>(config_.silence_timeout / 5, std::chrono::seconds(1)).count());
  pulse.set_silence_timeout_us(config_.silence_timeout.count());
  if (!seat.in_epoch) pulse.set_waiting_for(WaitingFor());
  streams_.Send(*seat.stream, std::move(message));
}

const std::string& Job::WaitingFor() {
  // Every heartbeat asks, so a large job looks only once a tick.
  constexpr int kAlwaysSearched = 256;
  if (world_size_ > kAlwaysSearched && !waiting_for_.empty()) return waiting_for_;
  std::vector<int> missing;
  auto seat = seats_.begin();
  for (int rank = 0; rank < world_size_; ++rank) {
    const bool held = seat != seats_.end() && seat->first == rank;
    if (!held || seat->second.in_epoch) missing.push_back(rank);
    if (held) ++seat;
  }
  return waiting_for_ = missing.empty() ? "a rank to reconnect" : FormatRanks(missing);
}

void Job::StepOut(int rank, Peer::State state) {
  seats_.at(rank).in_epoch = false;
  ++joining_;
  epoch_->roster()[rank].state = state;
  epoch_->roster()[rank].stream.reset();
}

void Job::Vacate(int rank, Peer::State state, const std::optional<Error>& error) {
  const Seat& seat = seats_.at(rank);
  if (seat.in_epoch) StepOut(rank, state);
  if (seat.stream) streams_.Dismiss(*seat.stream, error);
  --joining_;
  seats_.erase(rank);
}

void Job::Evict(const std::vector<int>& ranks, const std::string& what, const char* remedy,
                Time now) {
  std::vector<int> members;
  for (const int rank : ranks) {
    if (seats_.at(rank).in_epoch) {
      members.push_back(rank);
    } else {
      Vacate(rank, Peer::State::kLost, Error{ErrorKind::kUnavailable, "this rank " + what});
    }
  }
  if (members.empty()) return;
  const Roster& roster = epoch_->roster();
  const Error error{
      ErrorKind::kMembershipChanged,
      "epoch " + to_string(epoch_->number()) + " of job " + Quote(name_) + " is over: " +
          roster.Name(members) + " " + what + ". " + roster.LastSeen(members[0]) + " " + remedy +
          "; once it is restarted, the others can rejoin." + roster.EarlierFailure(members[0]),
      members};
  for (const int rank : members) Vacate(rank, Peer::State::kLost, error);
  epoch_->Fail(error, now);
}

Error Job::StaleEpoch(int rank, uint64_t epoch) const {
  return {ErrorKind::kMembershipChanged,
          "rank " + to_string(rank) + " is not in epoch " + to_string(epoch) + " of job " +
              Quote(name_) + ". Groups and layouts end with their epoch; make them again.",
          {rank}};
}

Error NotAMember(const v1::Join& join) {
  return {ErrorKind::kMembershipChanged,
          "rank " + to_string(join.rank()) + " (" + Process{join.host(), join.pid()}.ToString() +
              ") is no longer in epoch " + to_string(join.epoch()) + " of job " +
              Quote(join.job()) +
              ": it was out of reach for too long, or the coordinator was restarted. Call rejoin.",
          {join.rank()}};
}

}  // namespace gradcoord::server
