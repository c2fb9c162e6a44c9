#include "model.h"

#include <algorithm>

#include "gradcoord/core/limits.h"
#include "sim/answers.h"

namespace gradcoord::sim {

void Model::OnArrival(int rank, const v1::RoundId& round) {
  if (!alarm_sent_ && round.group() == plan_.GroupName(plan_.site) &&
      static_cast<int>(round.sequence()) == plan_.Sequence(plan_.site)) {
    heard_at_site_.insert(rank);
  }
}

void Model::OnUnconfirmedLeave(int rank) {
  schedule_.Count("outcome: an outage outlasted a closing rank");
  unconfirmed_ = true;
  harmed_.insert(rank);
}

void Model::CheckAnswer(int formation, int index, int rank, const test::Answer& answer,
                        bool from_result, uint64_t term) {
  const auto violate = [&](const std::string& what) {
    Violate(rank, "call " + std::to_string(index) + " " + what);
  };
  Round& round = rounds_[{formation, index}];
  if (from_result) {
    const std::string shared = Shared(answer);
    for (const auto& [other, theirs] : round.answers) {
      // What only the lost had heard dies with a coordinator.
      const bool lost = site_.struck() && (harmed_.contains(other) || harmed_.contains(rank));
      if (theirs == shared || lost) continue;
      violate(std::string("has two answers: ").append(theirs).append(" and ").append(shared));
    }
    if (round.term != 0 && round.term != term && answer.error &&
        answer.error->kind <= ErrorKind::kReplica) {
      schedule_.Count("outcome: a failed round outlived its coordinator");
    }
    round.answers[rank] = shared;
    round.term = term;
  }
  if (answer.error) return CheckError(formation, rank, *answer.error);

  if (plan_.program[index].op >= Op::kOpen && round.callers != plan_.Members(index).size()) {
    violate("ended before all members made it");
  }
  if (formation == 1 && index == plan_.site && SiteMustFail()) violate("should have failed");
  if (!IsRight(plan_, formation, index, rank, answer)) {
    violate("has a wrong result: " + answer.result.ShortDebugString() + answer.value);
  }
  schedule_.Count("outcome: right result");
}

void Model::CheckError(int formation, int rank, const Error& error) {
  schedule_.Count(ErrorKindName(error.kind));
  if (error.message.empty() || error.message.size() > limits::kErrorBytes) {
    return Violate(rank, "got a message of the wrong size: " + Describe(error));
  }
  if (formation == 1 && IsTheVerdict(error)) {
    verdict_seen_ = true;
    return;
  }
  // A rank rejoins only after an error, which was checked in its turn.
  const auto to_blame = [&](int blamed) {
    return harmed_.contains(blamed) || rejoined_.contains({formation, blamed});
  };
  const bool chaos = plan_.trouble == Trouble::kChaos || unconfirmed_;
  if (error.kind == ErrorKind::kMembershipChanged && (chaos || formation == 1) &&
      !error.ranks.empty() && std::all_of(error.ranks.begin(), error.ranks.end(), to_blame)) {
    return;
  }
  if (chaos && error.kind == ErrorKind::kUnavailable && harmed_.contains(rank)) return;
  Violate(rank, "got an error that nothing explains: " + Describe(error));
}

void Model::CheckJoinError(int rank, const Error& error, bool intruder) {
  schedule_.Count(ErrorKindName(error.kind));
  // A restarted worker is refused while its predecessor looks alive.
  const bool refused = error.kind == ErrorKind::kJoin && error.ranks == std::vector{rank};
  const bool lingers = plan_.trouble == Trouble::kEarlyLeave && rank == plan_.culprit;
  if (refused && (intruder || harmed_.contains(rank) || (lingers && site_.climate().stored)))
    return;
  // Some ranks can finish while another is lost, and then no further epoch forms.
  if (error.kind == ErrorKind::kUnavailable && ending() &&
      (plan_.trouble == Trouble::kChaos || unconfirmed_))
    return;
  Violate(rank, "could not join: " + Describe(error));
}

void Model::CheckEnd() {
  if (plan_.trouble == Trouble::kChaos || unconfirmed_) return;
  const bool carries_on = plan_.trouble <= Trouble::kWrongWorldSize ||
                          plan_.trouble == Trouble::kWrongLayout ||
                          plan_.trouble == Trouble::kAbort || plan_.trouble == Trouble::kDrift;
  // A worker that is away while its coordinator is may never be missed.
  const bool unmissed =
      site_.climate().faults > 0 && plan_.trouble >= Trouble::kLongFreeze && formation_ == 1;
  if (static_cast<int>(finished_.size()) != plan_.world_size) {
    Violate(plan_.culprit, "is in a job that not every rank finished");
  } else if (unmissed) {
    return;
  } else if (formation_ != (carries_on ? 1 : 2)) {
    Violate(plan_.culprit, "is in a job that took " + std::to_string(formation_) + " epochs");
  } else if (plan_.trouble > Trouble::kWrongWorldSize && !verdict_seen_) {
    Violate(plan_.culprit, "was never blamed");
  }
}

void Model::Violate(int rank, const std::string& what) {
  schedule_.Violate(plan_.ToString() + ": rank " + std::to_string(rank) + ": " + what);
}

bool Model::IsTheVerdict(const Error& error) const {
  const std::vector<int> culprit = {plan_.culprit};
  // Of two ranks that disagree, nobody can tell which is wrong.
  const auto minority_of = [&](const std::vector<int>& ranks) {
    return error.ranks == (ranks.size() == 2 ? ranks : culprit);
  };
  switch (plan_.trouble) {
    case Trouble::kWrongOperation:
    case Trouble::kWrongTag:
    case Trouble::kWrongLength:
    case Trouble::kWrongSettings:
    case Trouble::kWrongMembers:
      if (site_.struck() && error.kind == ErrorKind::kOrder) {  // Each heard its own ranks.
        return error.ranks.size() <= 2 &&
               std::binary_search(error.ranks.begin(), error.ranks.end(), plan_.culprit);
      }
      return error.kind == ErrorKind::kOrder &&
             minority_of({heard_at_site_.begin(), heard_at_site_.end()});
    case Trouble::kWrongGroupOrder:
      return error.kind == ErrorKind::kOrder && error.ranks.size() > 1 &&
             std::binary_search(error.ranks.begin(), error.ranks.end(), plan_.culprit);
    case Trouble::kWrongLayout:
      return error.kind == ErrorKind::kLayout && minority_of(plan_.Members(plan_.site));
    case Trouble::kDrift:
      return error.kind == ErrorKind::kReplica && minority_of(plan_.Members(plan_.site));
    case Trouble::kEarlyLeave:
      return error.kind == ErrorKind::kOrder && error.ranks == culprit;
    case Trouble::kAbort:
      return error.kind == ErrorKind::kArgument && error.ranks == culprit;
    case Trouble::kStuckThread:
      return error.kind == ErrorKind::kStall && error.ranks == culprit;
    case Trouble::kKill:
    case Trouble::kLongFreeze:
    case Trouble::kOutage:
      return error.kind == ErrorKind::kMembershipChanged && error.ranks == culprit;
    default:
      return false;
  }
}

bool Model::SiteMustFail() const {
  return plan_.trouble >= Trouble::kWrongOperation && plan_.trouble <= Trouble::kStuckThread;
}

}  // namespace gradcoord::sim
