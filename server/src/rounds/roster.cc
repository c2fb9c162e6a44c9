#include "rounds/roster.h"

#include <utility>

#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "rounds/group.h"

namespace gradcoord::server {
namespace {

constexpr size_t kHostBytes = 64;

}  // namespace

std::string Process::ToString() const {
  return Printable(host, kHostBytes) + ", pid " + std::to_string(pid);
}

Roster::Roster(std::string job, uint64_t epoch, std::vector<Peer> peers, bool elastic,
               Streams& streams)
    : job_(std::move(job)),
      epoch_(epoch),
      peers_(std::move(peers)),
      streams_(streams),
      turnover_{elastic} {}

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

}  // namespace gradcoord::server
