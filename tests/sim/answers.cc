#include "answers.h"

#include <algorithm>
#include <cmath>

#include "gradcoord/core/text.h"

namespace gradcoord::sim {
namespace {

// Each member has a copy of one element, one element of its own, and a weight of 1.
bool IsRightStep(const Plan& plan, int formation, int index, const v1::StepResult& step) {
  const int64_t copied = Input(plan, formation, index, -1);
  int64_t squares = copied * copied;
  int64_t sum = 0;
  for (const int rank : plan.Members(index)) {
    const int64_t own = Input(plan, formation, index, rank);
    squares += own * own;
    sum += own;
  }
  const auto weight = static_cast<double>(plan.Members(index).size());
  const double norm = std::sqrt(static_cast<double>(squares)) / weight;
  return std::abs(step.norm() - norm) <= 1e-15 * norm && step.count() == sum &&
         step.loss_sum() == static_cast<double>(sum) && step.weight() == weight;
}

}  // namespace

std::string Describe(const Error& error) {
  return std::string(ErrorKindName(error.kind)) + " [" + FormatRuns(error.ranks) +
         "]: " + error.message;
}

std::string Shared(const test::Answer& answer) {
  if (answer.error) return Describe(*answer.error);
  if (answer.result.has_declared()) return std::to_string(answer.result.declared().layout());
  return answer.result.SerializeAsString();
}

bool IsRight(const Plan& plan, int formation, int index, int rank, const test::Answer& answer) {
  const v1::Result& result = answer.result;
  std::vector<double> inputs;
  double sum = 0;
  for (const int member : plan.Members(index)) {
    inputs.push_back(static_cast<double>(Input(plan, formation, index, member)));
    sum += inputs.back();
  }
  const std::vector<double> values(result.values().values().begin(),
                                   result.values().values().end());
  switch (plan.program[index].op) {
    case Op::kGetKey:
      return answer.value ==
             std::to_string(Input(plan, formation, 0, (rank + 1) % plan.world_size));
    case Op::kSum:
      return values == std::vector{sum};
    case Op::kMax:
      return values == std::vector{*std::max_element(inputs.begin(), inputs.end())};
    case Op::kGather:
      return values == inputs;
    case Op::kStep:
      return IsRightStep(plan, formation, index, result.step());
    case Op::kDeclare:
      return result.declared().layout() != 0 &&
             result.declared().sketch_weights_size() == (inputs.size() > 1 ? 1 : 0);
    default:
      return result.outcome_case() == v1::Result::OUTCOME_NOT_SET;
  }
}

}  // namespace gradcoord::sim
