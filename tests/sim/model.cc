#include "model.h"

#include <algorithm>
#include <cmath>

#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"

namespace gradcoord::sim {
namespace {

std::string Describe(const Error& error) {
  return std::string(ErrorKindName(error.kind)) + " [" + FormatRuns(error.ranks) +
         "]: " + error.message;
}

// The part of an answer that every member must share.
std::string Shared(const client::Answer& answer) {
  if (answer.error) return Describe(*answer.error);
  if (answer.result.has_declared()) return std::to_string(answer.result.declared().layout());
  return answer.result.SerializeAsString();
}

}  // namespace

void Model::OnArrival(int rank, const v1::RoundId& round) {
  if (!alarm_sent_ && round.group() == plan_.GroupName(plan_.site) &&
      static_cast<int>(round.sequence()) == plan_.Sequence(plan_.site)) {
    heard_at_site_.insert(rank);
  }
}

void Model::CheckAnswer(int formation, int index, int rank, const client::Answer& answer,
                        bool from_result) {
  const auto violate = [&](const std::string& what) {
    Violate(rank, "call " + std::to_string(index) + " " + what);
  };
  Round& round = rounds_[{formation, index}];
  if (from_result) {
    const std::string shared = Shared(answer);
    if (round.answer && *round.answer != shared) violate("has two different answers");
    round.answer = shared;
  }
  if (answer.error) return CheckError(formation, rank, *answer.error);

  const Op op = plan_.program[index].op;
  if (op == Op::kSetKey) return;
  if (op == Op::kGetKey) {
    const int64_t value = Input(plan_, formation, 0, (rank + 1) % plan_.world_size);
    if (answer.value != std::to_string(value)) violate("got the wrong key: " + answer.value);
    return;
  }
  if (round.callers != plan_.Members(index).size()) violate("ended before all members made it");
  if (formation == 1 && index == plan_.site && SiteMustFail()) violate("should have failed");
  if (!IsRight(formation, index, answer.result)) {
    violate("has a wrong result: " + answer.result.ShortDebugString());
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
  const bool chaos = plan_.trouble == Trouble::kChaos;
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
  if (refused && (intruder || harmed_.contains(rank))) return;
  // Some ranks can finish while another is lost, and then no further epoch forms.
  if (error.kind == ErrorKind::kUnavailable && plan_.trouble == Trouble::kChaos && ending()) return;
  Violate(rank, "could not join: " + Describe(error));
}

void Model::CheckEnd() {
  if (plan_.trouble == Trouble::kChaos) return;
  const bool carries_on = plan_.trouble <= Trouble::kWrongWorldSize ||
                          plan_.trouble == Trouble::kWrongLayout ||
                          plan_.trouble == Trouble::kAbort || plan_.trouble == Trouble::kDrift;
  if (static_cast<int>(finished_.size()) != plan_.world_size) {
    Violate(plan_.culprit, "is in a job that not every rank finished");
  } else if (formation_ != (carries_on ? 1 : 2)) {
    Violate(plan_.culprit, "is in a job that took " + std::to_string(formation_) + " epochs");
  } else if (plan_.trouble > Trouble::kWrongWorldSize && !verdict_seen_) {
    Violate(plan_.culprit, "was never blamed");
  }
}

void Model::Violate(int rank, const std::string& what) {
  schedule_.Violate(plan_.ToString() + ": rank " + std::to_string(rank) + ": " + what);
}

bool Model::IsRight(int formation, int index, const v1::Result& result) const {
  std::vector<double> inputs;
  double sum = 0;
  for (const int rank : plan_.Members(index)) {
    inputs.push_back(static_cast<double>(Input(plan_, formation, index, rank)));
    sum += inputs.back();
  }
  const std::vector<double> values(result.values().values().begin(),
                                   result.values().values().end());
  switch (plan_.program[index].op) {
    case Op::kSum:
      return values == std::vector{sum};
    case Op::kMax:
      return values == std::vector{*std::max_element(inputs.begin(), inputs.end())};
    case Op::kGather:
      return values == inputs;
    case Op::kStep:
      return IsRightStep(formation, index, result.step());
    case Op::kDeclare:
      return result.declared().layout() != 0 &&
             result.declared().sketch_weights_size() == (inputs.size() > 1 ? 1 : 0);
    default:
      return result.outcome_case() == v1::Result::OUTCOME_NOT_SET;
  }
}

// Each member has a copy of one element, one element of its own, and a weight of 1.
bool Model::IsRightStep(int formation, int index, const v1::StepResult& step) const {
  const int64_t copied = Input(plan_, formation, index, -1);
  int64_t squares = copied * copied;
  int64_t sum = 0;
  for (const int rank : plan_.Members(index)) {
    const int64_t own = Input(plan_, formation, index, rank);
    squares += own * own;
    sum += own;
  }
  const auto weight = static_cast<double>(plan_.Members(index).size());
  const double norm = std::sqrt(static_cast<double>(squares)) / weight;
  return std::abs(step.norm() - norm) <= 1e-15 * norm && step.count() == sum &&
         step.loss_sum() == static_cast<double>(sum) && step.weight() == weight;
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
