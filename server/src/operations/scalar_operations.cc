// The calls that combine a few numbers from each member: all_reduce, all_gather and complete_loss.

#include <algorithm>

#include "gradcoord/core/elementwise_sum.h"
#include "gradcoord/core/exact_sum.h"
#include "gradcoord/core/limits.h"
#include "gradcoord/proto/convert.h"
#include "gradcoord/proto/repeated.h"
#include "operations/operation.h"

namespace gradcoord::server {
namespace {

Outcome ValuesOutcome(const std::vector<double>& values) {
  Outcome outcome;
  outcome.results.emplace_back().mutable_values()->mutable_values()->Assign(values.begin(),
                                                                            values.end());
  return outcome;
}

class AllReduce final : public Operation {
 public:
  using Operation::Operation;

  std::optional<Error> Add(int /*member*/, const v1::Contribution& contribution) override {
    const auto& field = contribution.all_reduce().values();
    const std::span<const double> values(field.data(), field.size());
    const v1::Reduction reduction = contribution.all_reduce().reduction();
    const bool sum = reduction == v1::REDUCTION_SUM;
    if (size_ == 0) {
      const size_t bytes = values.size() * (sum ? ElementwiseSum::kMostBytes : sizeof(double));
      if (auto fault = memory_.Grow(bytes)) return fault;
      size_ = field.size();
      if (sum) {
        sum_.emplace(values);
        return std::nullopt;
      }
      extremes_.assign(values.begin(), values.end());
    }
    if (sum_) {
      sum_->Add(values);
      return std::nullopt;
    }
    const auto pick = reduction == v1::REDUCTION_MAX ? Maximum : Minimum;
    for (int i = 0; i < size_; ++i) extremes_[i] = pick(extremes_[i], values[i]);
    return std::nullopt;
  }

  Outcome Finish() override {
    Outcome outcome = ValuesOutcome(extremes_);
    if (sum_) {
      auto& sums = *outcome.results[0].mutable_values()->mutable_values();
      proto::Pad(&sums, size_);
      sum_->Round({sums.mutable_data(), static_cast<size_t>(size_)});
    }
    return outcome;
  }

 private:
  static_assert(limits::kWorldSize <= ElementwiseSum::kMostLists);

  int size_ = 0;
  std::vector<double> extremes_;
  std::optional<ElementwiseSum> sum_;
};

class AllGather final : public Operation {
 public:
  using Operation::Operation;

  std::optional<Error> Add(int member, const v1::Contribution& contribution) override {
    const auto& values = contribution.all_gather().values();
    const size_t total = values.size() * group_.ranks.size();
    if (total > limits::kGatheredValues) {
      return ArgumentError("all_gather would return " + std::to_string(total) +
                           " values; the limit is " + std::to_string(limits::kGatheredValues));
    }
    if (values_.empty()) {
      if (auto fault = memory_.Grow(total * sizeof(double))) return fault;
      values_.resize(total);
    }
    std::copy(values.begin(), values.end(), values_.begin() + member * values.size());
    return std::nullopt;
  }

  Outcome Finish() override { return ValuesOutcome(values_); }

 private:
  std::vector<double> values_;
};

class CompleteLoss final : public Operation {
 public:
  using Operation::Operation;

  std::optional<Error> Add(int /*member*/, const v1::Contribution& contribution) override {
    return AddLoss(contribution.complete_loss().loss(), totals_, "loss");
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
  LossTotals totals_;
};

}  // namespace

std::unique_ptr<Operation> MakeScalarOperation(const v1::Contribution& call, GroupContext& group) {
  if (call.has_all_reduce()) return std::make_unique<AllReduce>(group);
  if (call.has_all_gather()) return std::make_unique<AllGather>(group);
  if (call.has_complete_loss()) return std::make_unique<CompleteLoss>(group);
  return std::make_unique<Operation>(group);
}

}  // namespace gradcoord::server
