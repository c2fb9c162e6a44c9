#include "calls.h"

#include <algorithm>
#include <utility>

#include "gradcoord/core/sketch.h"
#include "gradcoord/proto/convert.h"

namespace gradcoord::sim {
namespace {

constexpr Time kKeyTimeout = std::chrono::seconds(90);

struct RoundCall {
  v1::Contribution contribution;
  client::ShardSumSource shard_sums;
};

void FillDeclare(const std::vector<int>& members, int rank, Trouble mistake, v1::Declare& declare) {
  const int size = static_cast<int>(members.size());
  const auto member = std::find(members.begin(), members.end(), rank) - members.begin();
  const int replicas = mistake == Trouble::kWrongLayout ? size + 1 : size;
  proto::Encode(Shard{.name = "copied", .replicas = replicas}, *declare.add_shards());
  proto::Encode(Shard{"split", {size}, static_cast<int>(member), size}, *declare.add_shards());
}

void FillStep(double copied, double own, uint32_t members, Trouble mistake,
              const v1::Declared& layout, RoundCall& call) {
  v1::Step& step = *call.contribution.mutable_step();
  step.set_mode(v1::STEP_MODE_FINISH);
  step.set_layout(layout.layout());
  step.mutable_work();  // For the Reporter to fill in, or remove.
  proto::Encode(StepSettings{.max_norm = mistake == Trouble::kWrongSettings ? 2 : 1},
                *step.mutable_settings());
  LossTotals loss;
  loss.Add(own, 1.0, static_cast<int64_t>(own));
  proto::Encode(loss, *step.mutable_loss());
  step.set_maximum(std::max(copied, own));

  ExactSum copy;
  copy.AddSquare(copied);
  GradientTotals totals;
  totals.SquaresFor(members).Add(copy);
  totals.SquaresFor(1).AddSquare(own);
  for (const CopiedSum& term : totals.squares) {
    v1::Step::Squares& squares = *step.add_squares();
    squares.set_replicas(term.copies);
    proto::Encode(term.sum, *squares.mutable_sum());
  }
  if (layout.sketch_weights().empty()) return;
  step.set_sketch(sketch::Multiply(layout.sketch_weights(0), sketch::Residue(copy)));
  call.shard_sums = [squares = copy.Magnitude()](v1::ShardSums& sums) {
    sums.add_mantissas(squares.mantissa());
    sums.add_exponents(squares.exponent());
  };
}

}  // namespace

void MakeCall(const Plan& plan, int formation, int index, int rank, Trouble mistake,
              const v1::Declared& layout, client::Session& session, Time now) {
  RoundCall call;
  v1::Contribution& contribution = call.contribution;
  contribution.mutable_round()->set_group(plan.GroupName(index));
  const auto own = static_cast<double>(Input(plan, formation, index, rank));
  std::vector<int> members = plan.Members(index);
  const Op op = mistake == Trouble::kWrongOperation ? Op::kMax : plan.program[index].op;
  switch (op) {
    case Op::kSetKey:
      return session.RequestKey(std::to_string(rank),
                                std::to_string(Input(plan, formation, 0, rank)), {}, now);
    case Op::kGetKey:
      return session.RequestKey(std::to_string((rank + 1) % plan.world_size), std::nullopt,
                                kKeyTimeout, now);
    case Op::kOpen:
      if (mistake == Trouble::kWrongMembers) members.erase(members.begin() + (members[0] == rank));
      contribution.mutable_open_group()->mutable_ranks()->Assign(members.begin(), members.end());
      break;
    case Op::kDeclare:
      FillDeclare(members, rank, mistake, *contribution.mutable_declare());
      break;
    case Op::kSum:
    case Op::kMax:
      contribution.mutable_all_reduce()->set_reduction(op == Op::kSum ? v1::REDUCTION_SUM
                                                                      : v1::REDUCTION_MAX);
      contribution.mutable_all_reduce()->add_values(own);
      if (mistake == Trouble::kWrongLength) contribution.mutable_all_reduce()->add_values(own);
      break;
    case Op::kGather:
      contribution.mutable_all_gather()->add_values(own);
      break;
    case Op::kStep: {
      const auto copied = static_cast<double>(Input(plan, formation, index, -1));
      FillStep(mistake == Trouble::kDrift ? 1.1 * copied : copied, own, members.size(), mistake,
               layout, call);
      break;
    }
    default:
      contribution.mutable_barrier();
  }
  if (mistake == Trouble::kWrongTag) contribution.set_tag("other");
  if (mistake == Trouble::kAbort) proto::SetFailure(contribution, ErrorKind::kArgument, "aborted");
  session.Contribute(std::move(contribution), std::move(call.shard_sums), now);
}

}  // namespace gradcoord::sim
