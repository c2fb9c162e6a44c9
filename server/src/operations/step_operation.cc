#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "gradcoord/core/limits.h"
#include "gradcoord/core/ranks_by_claim.h"
#include "gradcoord/core/sketch.h"
#include "gradcoord/core/text.h"
#include "gradcoord/proto/convert.h"
#include "operations/balances.h"
#include "operations/operation.h"
#include "operations/replicas.h"

namespace gradcoord::server {
namespace {

Error Malformed(const std::string& why) { return ArgumentError("its step is malformed: " + why); }

class Step final : public Operation {
 public:
  Step(const Signature& signature, GroupContext& group)
      : Operation(group),
        settings_(signature.settings),
        layout_(group.layouts.Use(signature.layout)),
        balances_(group, memory_) {}

  std::optional<Error> Add(int member, const v1::Contribution& contribution) override {
    const v1::Step& step = contribution.step();
    if (layout_ == nullptr) {
      return Error{ErrorKind::kLayout, "layout " + std::to_string(step.layout()) +
                                           " is unknown. A group keeps at most the " +
                                           std::to_string(limits::kLayouts) +
                                           " most recently used; declare it again"};
    }
    if (auto error = AddGradients(group_.ranks[member], step)) return error;
    if (auto error = step.has_groups() ? AddGroups(step) : std::nullopt) return error;
    if (auto error = settings_.skip ? AddSpikes(member, step) : std::nullopt) return error;
    if (auto problem = balances_.Add(step.balance())) return Malformed(*problem);
    if (auto error = AddUnused(step)) return error;
    if (auto error = AddOrigin(group_.ranks[member], step)) return error;
    if (step.has_number()) number_ = std::max(number_.value_or(INT64_MIN), step.number());
    if (step.mode() != v1::STEP_MODE_FINISH) return std::nullopt;
    if (static_cast<size_t>(settings_.loss_replicas) > group_.ranks.size()) {
      return ArgumentError("loss_replicas is " + std::to_string(settings_.loss_replicas) +
                           ", but the group's size is " + std::to_string(group_.ranks.size()));
    }
    weighted_ = true;
    return AddLoss(step.loss(), loss_, "step");
  }

  std::optional<Error> AddShardSums(int member, const v1::ShardSums& sums) override {
    if (auto error = copies_ ? copies_->Add(member, sums) : std::nullopt) return error;
    return unbalanced_ ? balances_.AddDetails(member, sums) : std::nullopt;
  }

  Outcome Finish() override {
    if (auto problem = CheckTotals(loss_, settings_.loss_replicas)) {
      return {.error =
                  Error{ErrorKind::kArgument,
                        "a step of " + group_.title + " failed: " + *problem + ".", group_.ranks}};
    }
    if (!copies_ && !unbalanced_ && NeedsInquiry()) return {};
    const LossTotals* loss = weighted_ ? &loss_ : nullptr;
    StepResult result = ResolveStep(gradients_, loss, settings_);
    std::vector<double> norms;
    if (groups_) norms = ResolveGroups(*groups_, loss, settings_, result);
    if (settings_.skip) ResolveSpike(*settings_.skip, spikes_, result);
    result.nonfinite_ranks.assign(nonfinite_ranks_.begin(), nonfinite_ranks_.end());
    result.nonfinite_partition = std::move(nonfinite_partition_);
    result.vetoed_by = Ascending(std::move(vetoed_by_));
    if (result.vetoed_by.empty()) result.origin = FindOrigin(result);
    const std::optional<int64_t> number = number_ ? number_ : settings_.step;
    for (auto& [error, warns] : Findings()) {
      const std::string step = number ? "step " + std::to_string(*number) : "a step";
      error.message = "in " + step + " of " + group_.title + ", " + error.message;
      if (!warns) return {.error = std::move(error)};
      group_.roster.ReportWarning(error);
      if (result.warning.empty()) result.warning = std::move(error.message);
    }
    Outcome outcome;
    v1::StepResult& reply = *outcome.results.emplace_back().mutable_step();
    proto::Encode(result, reply);
    reply.mutable_norms()->Add(norms.begin(), norms.end());
    if (settings_.skip) proto::Encode(spikes_, *reply.mutable_spikes());
    for (const auto& [name, count] : unused_) {
      if (count.ranks == count.holders) reply.add_unused(name);
    }
    return outcome;
  }

 private:
  struct Finding {
    Error error;
    bool warns;
  };

  struct Unused {
    int ranks = 0;
    int holders = 0;
  };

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
    checksum_ += step.checksum();
    if (std::isfinite(step.maximum())) return std::nullopt;

    if (auto problem = CheckName("the non-finite partition's name", step.nonfinite_partition(),
                                 limits::kPartitionNameBytes)) {
      return Malformed(*problem);
    }
    nonfinite_ranks_.insert(rank);
    if (rank == *nonfinite_ranks_.begin()) nonfinite_partition_ = step.nonfinite_partition();
    return std::nullopt;
  }

  std::optional<Error> AddGroups(const v1::Step& step) {
    if (!groups_) {
      const size_t count = step.groups().norms() + step.groups().limits_size();
      if (auto fault = memory_.Grow(count * (sizeof(GradientTotals) + sizeof(double))))
        return fault;
      groups_ = proto::EmptyTotals(step.groups());
    }
    std::vector<GradientTotals>& groups = groups_->groups;
    if (step.veto()) {  // That rank's part of each is unknown. The first veto marks them all.
      for (size_t i = 0; vetoed_by_.size() == 1 && i < groups.size(); ++i) {
        groups[i].maximum = std::nan("");
      }
      return std::nullopt;
    }
    for (const v1::GroupSums::Sum& sum : step.groups().sums()) {
      if (sum.group() >= groups.size() ||
          !std::ranges::binary_search(layout_->replica_counts, sum.replicas())) {
        return Malformed("a sum has an unknown group or number of replicas");
      }
      GradientTotals& totals = groups[sum.group()];
      const size_t held = totals.squares.capacity();
      if (!proto::AddTo(sum, totals)) return Malformed("a group's sum is out of range");
      const size_t added = totals.squares.capacity() - held;
      if (auto fault = memory_.Grow(added * sizeof(CopiedSum))) return fault;
    }
    return std::nullopt;
  }

  // Keeps the history with the most steps, and of those the lowest member's.
  std::optional<Error> AddSpikes(int member, const v1::Step& step) {
    SpikeHistory history = proto::Decode(step.spikes());
    if (auto problem = CheckHistory(history)) return Malformed(*problem);
    if (std::pair(history.steps, -member) > std::pair(spikes_.steps, -spikes_member_)) {
      spikes_ = std::move(history);
      spikes_member_ = member;
    }
    return std::nullopt;
  }

  // Keeps the ranks of the least depth, and the rest of the one with the earliest microbatch.
  std::optional<Error> AddOrigin(int rank, const v1::Step& step) {
    const bool in_loss =
        step.mode() == v1::STEP_MODE_FINISH && !std::isfinite(step.loss().nonfinite());
    if (!step.has_origin() && !in_loss) return std::nullopt;
    if (step.origin().parameter().size() > limits::kPartitionNameBytes) {
      return Malformed("the origin's parameter has too long a name");
    }
    Origin met =
        step.has_origin() ? proto::Decode(step.origin()) : Origin{.place = Origin::Place::kLoss};
    const std::tuple order(step.origin().depth(), met.microbatch.value_or(INT64_MAX), rank);
    if (origin_ && std::get<0>(order) > std::get<0>(origin_order_)) return std::nullopt;
    const bool is_beside = origin_ && std::get<0>(order) == std::get<0>(origin_order_);
    met.ranks = is_beside ? std::move(origin_->ranks) : std::vector<int>();
    met.ranks.push_back(rank);
    if (is_beside && origin_order_ < order) {
      origin_->ranks = std::move(met.ranks);
    } else {
      origin_ = std::move(met);
      origin_order_ = order;
    }
    return std::nullopt;
  }

  std::optional<Origin> FindOrigin(const StepResult& result) {
    if (result.finite && std::isfinite(result.loss)) return std::nullopt;
    if (origin_) {
      origin_->ranks = Ascending(std::move(origin_->ranks));
      return origin_;
    }
    // With neither, finite losses have a total that is not.
    if (result.nonfinite_ranks.empty()) return Origin{group_.ranks, {}, "", Origin::Place::kLoss};
    return Origin{result.nonfinite_ranks, {}, result.nonfinite_partition};
  }

  std::optional<Error> AddUnused(const v1::Step& step) {
    if (step.unused_size() != step.unused_holders_size()) return Malformed("its lists differ");
    for (int i = 0; i < step.unused_size(); ++i) {
      Unused& count = unused_[step.unused(i)];
      count = {count.ranks + 1, std::max(count.holders, step.unused_holders(i))};
      if (auto fault = memory_.Grow(count.ranks == 1 ? kMapEntryBytes : 0)) return fault;
    }
    return std::nullopt;
  }

  // Once a step.
  bool NeedsInquiry() {
    const bool finite = std::isfinite(gradients_.maximum);
    bool differ = finite && (sketch_ != 0 || checksum_ != 0);
    if (settings_.replica_check == ReplicaCheck::kOff) differ = false;
    if (settings_.replica_check == ReplicaCheck::kWarn) {
      differ = layout_->replica_warning.IsDue(differ);
    }
    if (differ) copies_.emplace(*layout_, group_, memory_);
    if (!differ) layout_->bits_warning.IsDue(false);

    unbalanced_ = finite && balances_.Differ(gradients_);
    if (balances_.warns()) unbalanced_ = layout_->balance_warning.IsDue(unbalanced_);
    return copies_ || unbalanced_;
  }

  // Copies that differ also upset the balance, and say more about the cause.
  std::vector<Finding> Findings() {
    std::vector<Finding> findings;
    std::optional<Error> error;
    if (copies_) {
      error = copies_->Compare(SumOfQuotients(gradients_.squares), settings_.replica_tolerance);
      if (error) findings.push_back({*error, settings_.replica_check == ReplicaCheck::kWarn});
    }
    if (unbalanced_ && (error = balances_.Explain())) {
      findings.push_back({*error, balances_.warns()});
    }
    error = copies_ && findings.empty() ? copies_->CompareBits() : std::nullopt;
    if (copies_ && layout_->bits_warning.IsDue(error.has_value())) {
      findings.push_back({*error, true});
    }
    return findings;
  }

  StepSettings settings_;
  std::shared_ptr<Layout> layout_;

  GradientTotals gradients_;
  std::optional<GroupTotals> groups_;
  SpikeHistory spikes_;
  int spikes_member_ = 0;  // Whose that is.
  bool weighted_ = false;
  LossTotals loss_;
  uint64_t sketch_ = 0;
  uint64_t checksum_ = 0;
  Balances balances_;
  std::map<uint64_t, Unused> unused_;  // By the hash of a name.
  std::vector<int> vetoed_by_;
  std::set<int> nonfinite_ranks_;
  std::string nonfinite_partition_;  // Of the lowest of them.
  std::optional<Origin> origin_;
  std::tuple<uint32_t, int64_t, int> origin_order_;
  std::optional<int64_t> number_;

  // What an inquiry is about, if there is one.
  std::optional<Copies> copies_;
  bool unbalanced_ = false;
};

}  // namespace

std::unique_ptr<Operation> MakeStep(const Signature& signature, GroupContext& group) {
  return std::make_unique<Step>(signature, group);
}

}  // namespace gradcoord::server
