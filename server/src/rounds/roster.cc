#include "rounds/roster.h"

#include <utility>

#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "rounds/group.h"

namespace gradcoord::server {
namespace {

using Member = v1::JobRecord::Member;

constexpr size_t kHostBytes = 64;

}  // namespace

std::string Process::ToString() const {
  return Printable(host, kHostBytes) + ", pid " + std::to_string(pid);
}

Roster::Roster(const v1::JobRecord& record, Streams& streams, JobHistory& job_history,
               Budget& budget)
    : history(job_history),
      reports(record.members_size(), budget),
      pace(record.members_size()),
      turnover{.elastic = record.max_workers() != 0},
      job_(record.job()),
      epoch_(record.epoch()),
      streams_(streams) {
  for (const Member& member : record.members()) {
    Peer& peer = peers_.emplace_back();
    peer.process = {record.places(static_cast<int>(member.place())).host(), member.pid()};
    if (member.state() == Member::STATE_PRESENT) continue;
    peer.state = member.state() == Member::STATE_LOST ? Peer::State::kLost : Peer::State::kLeft;
  }
}

std::vector<int> Roster::Ranks(Peer::State state) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < size(); ++rank) {
    if (peers_[rank].state == state) ranks.push_back(rank);
  }
  return ranks;
}

void Roster::ReportFailure(const Error& error) {
  streams_.Warn(job_, epoch_, error);
  history.OnError(error, *this);
}

std::optional<v1::Straggler> Roster::Straggler() const {
  std::optional<v1::Straggler> straggler = pace.Worst();
  if (!straggler) return std::nullopt;
  straggler->set_host(peers_[straggler->rank()].process.host);
  straggler->set_pid(peers_[straggler->rank()].process.pid);
  straggler->set_epoch(epoch_);
  return straggler;
}

void Roster::ReportWarning(const Error& warning) {
  streams_.Warn(warning.message);
  streams_.Report({Event::Kind::kWarning, job_, epoch_, warning});
}

void Roster::Send(int rank, Message message) {
  const std::optional<StreamId>& stream = peers_[rank].stream;
  if (stream) streams_.Send(*stream, std::move(message));
}

std::string Roster::Name(std::span<const int> ascending) const {
  if (ascending.empty()) return FormatRanks(ascending);
  const std::string first = "rank " + std::to_string(ascending[0]);
  const std::string process = peers_[ascending[0]].process.ToString();
  if (ascending.size() > 2) return FormatRanks(ascending) + " (" + first + " on " + process + ")";
  return first + " (" + process + ")" + (ascending.size() == 2 ? " and " + Name(ascending[1]) : "");
}

std::string Roster::LastSeen(int rank) const {
  const Peer& peer = peers_[rank];
  const std::string subject = "Rank " + std::to_string(rank);
  if (peer.last_group == nullptr) return subject + " has entered no round.";
  return subject + " last entered " + peer.last_group->NameRound(peer.last_sequence) + " (" +
         peer.last_call + ").";
}

std::string Roster::EarlierFailure(int rank) const {
  const std::shared_ptr<const Error>& failure = peers_[rank].failure;
  if (failure == nullptr) return "";
  return std::string(" Before that it met ") + ErrorKindName(failure->kind) + ": " +
         Printable(failure->message, limits::kReasonBytes);
}

Error Roster::EpochOver(const std::vector<int>& ranks, const std::string& what) const {
  return {ErrorKind::kMembershipChanged,
          "epoch " + std::to_string(epoch_) + " of job " + Quote(job_) + " is over: " +
              (ranks.empty() ? what : Name(ranks) + " " + what + EarlierFailure(ranks[0])),
          ranks};
}

}  // namespace gradcoord::server
