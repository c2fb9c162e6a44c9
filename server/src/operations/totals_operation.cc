#include "gradcoord/core/step.h"
#include "gradcoord/proto/convert.h"
#include "operations/operation.h"

namespace gradcoord::server {
namespace {

class CompleteLoss final : public Operation {
 public:
  explicit CompleteLoss(GroupContext& group) : group_(group) {}

  std::optional<Error> Add(int /*member*/, const v1::Contribution& contribution) override {
    if (auto problem = proto::AddTo(contribution.complete_loss().loss(), totals_)) {
      return ArgumentError("its loss is malformed: " + *problem);
    }
    return std::nullopt;
  }

  Outcome Finish() override {
    if (auto problem = CheckTotals(totals_, 1)) {
      return {.error = Error{ErrorKind::kArgument,
                             "the loss of " + group_.title + " failed: " + *problem + ".",
                             group_.ranks}};
    }
    const StepResult resolved = ResolveStep({}, &totals_, {});
    Outcome outcome;
    v1::GlobalLoss& loss = *outcome.results.emplace_back().mutable_loss();
    loss.set_sum(resolved.loss_sum);
    loss.set_weight(resolved.weight);
    loss.set_count(resolved.count);
    loss.set_mean(totals_.weight.IsZero() ? 0 : resolved.loss);
    return outcome;
  }

 private:
  GroupContext& group_;
  LossTotals totals_;
};

}  // namespace

std::unique_ptr<Operation> MakeCompleteLoss(GroupContext& group) {
  return std::make_unique<CompleteLoss>(group);
}

}  // namespace gradcoord::server
