// all_reduce and all_gather.

#include <algorithm>

#include "gradcoord/core/exact_sum.h"
#include "gradcoord/core/limits.h"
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
  AllReduce(const Signature& signature, Budget& budget)
      : reduction_(signature.reduction), length_(signature.length), memory_(budget, Use::kRound) {}

  std::optional<Error> Add(int /*member*/, const v1::Contribution& contribution) override {
    const auto& values = contribution.all_reduce().values();
    const bool sum = reduction_ == v1::REDUCTION_SUM;
    if (values_.empty()) {
      if (auto fault = memory_.Grow(length_ * (sum ? sizeof(FloatSum) : sizeof(double)))) {
        return fault;
      }
      values_.assign(values.begin(), values.end());
      sums_.resize(sum ? length_ : 0);
    }
    const auto pick = reduction_ == v1::REDUCTION_MAX ? Maximum : Minimum;
    for (int i = 0; i < length_; ++i) {
      if (sum) {
        sums_[i].Add(values[i]);
      } else {
        values_[i] = pick(values_[i], values[i]);
      }
    }
    return std::nullopt;
  }

  Outcome Finish() override {
    for (size_t i = 0; i < sums_.size(); ++i) values_[i] = sums_[i].ToDouble();
    return ValuesOutcome(values_);
  }

 private:
  v1::Reduction reduction_;
  int length_;
  Reservation memory_;
  std::vector<double> values_;
  std::vector<FloatSum> sums_;
};

class AllGather final : public Operation {
 public:
  AllGather(const Signature& signature, GroupContext& group)
      : length_(signature.length),
        total_(length_ * group.ranks.size()),
        memory_(group.budget, Use::kRound) {}

  std::optional<Error> Add(int member, const v1::Contribution& contribution) override {
    if (total_ > limits::kGatheredValues) {
      return ArgumentError("all_gather would return " + std::to_string(total_) +
                           " values; the limit is " + std::to_string(limits::kGatheredValues));
    }
    if (values_.empty()) {
      if (auto fault = memory_.Grow(total_ * sizeof(double))) return fault;
      values_.resize(total_);
    }
    const auto& values = contribution.all_gather().values();
    std::copy(values.begin(), values.end(), values_.begin() + member * length_);
    return std::nullopt;
  }

  Outcome Finish() override { return ValuesOutcome(values_); }

 private:
  size_t length_;
  size_t total_;
  Reservation memory_;
  std::vector<double> values_;
};

}  // namespace

std::unique_ptr<Operation> MakeAllReduce(const Signature& signature, GroupContext& group) {
  return std::make_unique<AllReduce>(signature, group.budget);
}

std::unique_ptr<Operation> MakeAllGather(const Signature& signature, GroupContext& group) {
  return std::make_unique<AllGather>(signature, group);
}

}  // namespace gradcoord::server
