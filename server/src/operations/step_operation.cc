#include <algorithm>
#include <cmath>
#include <set>
#include <utility>

#include "gradcoord/core/limits.h"
#include "gradcoord/core/ranks_by_claim.h"
#include "gradcoord/core/sketch.h"
#include "gradcoord/core/text.h"
#include "gradcoord/proto/convert.h"
#include "operations/operation.h"
#include "operations/replicas.h"

namespace gradcoord::server {
namespace {

// Under ReplicaCheck::kWarn, copies that keep differing cost a second trip only this often.
constexpr int kStepsPerWarning = 100;

// Wider than any sum of squares, and narrow enough that exponents never overflow.
constexpr int kMaxSumExponent = 4096;

Error Malformed(const std::string& why) { return ArgumentError("its step is malformed: " + why); }

class Step final : public Operation {
 public:
  Step(const Signature& signature, GroupContext& group)
      : Operation(group),
        settings_(signature.settings),
        layout_(group.layouts.Use(signature.layout)) {}

  std::optional<Error> Add(int member, const v1::Contribution& contribution) override {
    const v1::Step& step = contribution.step();
    if (layout_ == nullptr) {
      return Error{ErrorKind::kLayout, "layout " + std::to_string(step.layout()) +
                                           " is unknown. A group keeps at most the " +
                                           std::to_string(limits::kLayouts) +
                                           " most recently used; declare it again"};
    }
    if (auto error = AddGradients(group_.ranks[member], step)) return error;
    if (step.mode() != v1::STEP_MODE_FINISH) return std::nullopt;
    if (static_cast<size_t>(settings_.loss_replicas) > group_.ranks.size()) {
      return ArgumentError("loss_replicas is " + std::to_string(settings_.loss_replicas) +
                           ", but the group's size is " + std::to_string(group_.ranks.size()));
    }
    weighted_ = true;
    if (auto problem = proto::AddTo(step.loss(), loss_)) return Malformed(*problem);
    return std::nullopt;
  }

  std::optional<Error> AddShardSums(int member, const v1::ShardSums& sums) override {
    const int count = layout_->compared_counts[member];
    const auto outside = [](int e) { return e < -kMaxSumExponent || e > kMaxSumExponent; };
    if (sums.mantissas_size() != count || sums.exponents_size() != count ||
        std::any_of(sums.exponents().begin(), sums.exponents().end(), outside)) {
      return ArgumentError("its shard sums are malformed");
    }
    if (auto fault = memory_.Grow(count * sizeof(WideFloat))) return fault;
    shard_squares_[member].reserve(count);
    for (int i = 0; i < count; ++i) {
      shard_squares_[member].push_back(
          WideFloat::FromInteger(sums.mantissas(i), sums.exponents(i)));
    }
    return std::nullopt;
  }

  Outcome Finish() override {
    if (auto problem = CheckTotals(loss_, settings_.loss_replicas)) {
      return {.error =
                  Error{ErrorKind::kArgument,
                        "a step of " + group_.title + " failed: " + *problem + ".", group_.ranks}};
    }
    if (shard_squares_.empty() && NeedsInquiry()) {
      shard_squares_.resize(group_.ranks.size());
      return {};
    }
    StepResult result = ResolveStep(gradients_, weighted_ ? &loss_ : nullptr, settings_);
    result.nonfinite_ranks.assign(nonfinite_ranks_.begin(), nonfinite_ranks_.end());
    result.nonfinite_partition = std::move(nonfinite_partition_);
    result.vetoed_by = Ascending(std::move(vetoed_by_));
    if (auto error = Compare()) {
      if (settings_.replica_check == ReplicaCheck::kError) return {.error = std::move(error)};
      group_.roster.ReportWarning(*error);
      result.warning = std::move(error->message);
    }
    Outcome outcome;
    proto::Encode(result, *outcome.results.emplace_back().mutable_step());
    return outcome;
  }

 private:
  std::optional<Error> AddGradients(int rank, const v1::Step& step) {
    if (step.veto()) {
      vetoed_by_.push_back(rank);
      gradients_.maximum = std::nan("");
      return std::nullopt;
    }
    if (step.maximum() < 0) return Malformed("the maximum is negative");
    if (step.sketch() >= sketch::kPrime) return Malformed("the sketch is not reduced");
    const std::vector<uint32_t>& counts = layout_->replica_counts;
    if (static_cast<size_t>(step.squares_size()) > counts.size())
      return Malformed("it has too many sums");
    for (const v1::Step::Squares& squares : step.squares()) {
      if (!std::binary_search(counts.begin(), counts.end(), squares.replicas())) {
        return Malformed("no partition has replicas=" + std::to_string(squares.replicas()));
      }
      if (squares.sum().negative() ||
          !proto::AddTo(squares.sum(), gradients_.SquaresFor(squares.replicas()))) {
        return Malformed("a sum of squares is out of range");
      }
    }
    gradients_.maximum = Maximum(gradients_.maximum, step.maximum());
    sketch_ = sketch::Add(sketch_, step.sketch());
    if (std::isfinite(step.maximum())) return std::nullopt;

    if (auto problem = CheckName("the non-finite partition's name", step.nonfinite_partition(),
                                 limits::kPartitionNameBytes)) {
      return Malformed(*problem);
    }
    nonfinite_ranks_.insert(rank);
    if (rank == *nonfinite_ranks_.begin()) nonfinite_partition_ = step.nonfinite_partition();
    return std::nullopt;
  }

  bool NeedsInquiry() {
    const bool differ = sketch_ != 0 && std::isfinite(gradients_.maximum);
    if (settings_.replica_check != ReplicaCheck::kWarn) {
      return differ && settings_.replica_check == ReplicaCheck::kError;
    }
    int& wait = layout_->steps_until_inquiry;
    if (wait > 0) --wait;
    if (!differ || wait > 0) return false;
    wait = kStepsPerWarning;
    return true;
  }

  std::optional<Error> Compare() const {
    if (shard_squares_.empty()) return std::nullopt;
    std::optional<Error> error =
        CompareCopies(*layout_, shard_squares_, SumOfQuotients(gradients_.squares),
                      settings_.replica_tolerance, group_);
    if (error) {
      const std::string step =
          settings_.step ? "step " + std::to_string(*settings_.step) : "a step";
      error->message = "in " + step + " of " + group_.title + ", " + error->message;
    }
    return error;
  }

  StepSettings settings_;
  std::shared_ptr<Layout> layout_;

  GradientTotals gradients_;
  bool weighted_ = false;
  LossTotals loss_;
  uint64_t sketch_ = 0;
  std::vector<int> vetoed_by_;
  std::set<int> nonfinite_ranks_;
  std::string nonfinite_partition_;  // Of the lowest of them.

  std::vector<std::vector<WideFloat>> shard_squares_;  // Empty until an inquiry.
};

}  // namespace

std::unique_ptr<Operation> MakeStep(const Signature& signature, GroupContext& group) {
  return std::make_unique<Step>(signature, group);
}

}  // namespace gradcoord::server
