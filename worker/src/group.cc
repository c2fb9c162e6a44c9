#include "gradcoord/worker/group.h"

#include <algorithm>
#include <utility>

#include "context.h"
#include "gradcoord/client/status.h"
#include "gradcoord/core/arguments.h"
#include "gradcoord/proto/convert.h"
#include "step/layout_step.h"

namespace gradcoord {
namespace {

// Puts `values` in `field`, which is part of `contribution`, and runs a round that returns
// `expected` of them.
absl::StatusOr<std::vector<double>> ScalarRound(const worker::Channel& channel,
                                                v1::Contribution& contribution,
                                                google::protobuf::RepeatedField<double>& field,
                                                std::span<const double> values,
                                                std::string_view tag, size_t expected) {
  if (auto problem = CheckScalars(tag, values.size())) {
    return worker::FailRound(channel, ErrorKind::kArgument, *problem);
  }
  field.Assign(values.begin(), values.end());
  const absl::StatusOr<v1::Result> result =
      worker::RunTagged(channel, std::move(contribution), tag);
  if (!result.ok()) return result.status();
  const auto& answer = result->values().values();
  if (static_cast<size_t>(answer.size()) != expected) return worker::MalformedReply("a round");
  return std::vector<double>(answer.begin(), answer.end());
}

}  // namespace

absl::StatusOr<std::vector<double>> Group::AllReduce(std::span<const double> values,
                                                     Reduction reduction, std::string_view tag) {
  v1::Contribution contribution;
  contribution.mutable_all_reduce()->set_reduction(reduction == Reduction::kSum ? v1::REDUCTION_SUM
                                                   : reduction == Reduction::kMax
                                                       ? v1::REDUCTION_MAX
                                                       : v1::REDUCTION_MIN);
  return ScalarRound(channel_, contribution, *contribution.mutable_all_reduce()->mutable_values(),
                     values, tag, values.size());
}

absl::StatusOr<std::vector<std::vector<double>>> Group::AllGather(std::span<const double> values,
                                                                  std::string_view tag) {
  v1::Contribution contribution;
  const size_t length = values.size();
  const absl::StatusOr<std::vector<double>> flat =
      ScalarRound(channel_, contribution, *contribution.mutable_all_gather()->mutable_values(),
                  values, tag, length * world_size());
  if (!flat.ok()) return flat.status();
  std::vector<std::vector<double>> lists(world_size());
  for (size_t i = 0; i < lists.size(); ++i) {
    lists[i].assign(flat->begin() + i * length, flat->begin() + (i + 1) * length);
  }
  return lists;
}

absl::Status Group::Barrier(std::string_view tag) {
  v1::Contribution contribution;
  contribution.mutable_barrier();
  return worker::RunTagged(channel_, std::move(contribution), tag).status();
}

absl::StatusOr<Layout> Group::Declare(std::vector<Shard> shards) {
  if (auto problem = CheckShards(shards)) return RefuseLayout(*problem);
  v1::Contribution contribution;
  v1::Declare& declare = *contribution.mutable_declare();
  for (const Shard& shard : shards) proto::Encode(shard, *declare.add_shards());
  const absl::StatusOr<v1::Result> result = worker::RunRound(channel_, std::move(contribution));
  if (!result.ok()) return result.status();
  const auto compared = std::ranges::count_if(shards, IsCompared);
  const v1::Declared& declared = result->declared();
  if (result->has_declared() && !declared.checks_content()) {
    return ToStatus({ErrorKind::kLayout,
                     "the coordinator is older than this worker, and cannot make its checks. "
                     "Upgrade the coordinator first"});
  }
  if (!result->has_declared() || declared.sketch_weights_size() != compared ||
      declared.checksum_weights_size() != compared) {
    return worker::MalformedReply("declare");
  }
  worker::Channel channel = channel_;
  channel.epoch = result->round().epoch();
  return Layout(std::make_shared<worker::LayoutStep>(channel, std::move(shards), declared));
}

absl::Status Group::Abort(std::string_view reason, FailureSource source) {
  return worker::FailRound(channel_, ErrorKind::kArgument,
                           reason.empty() ? "it aborted" : std::string(reason), source);
}

absl::Status Group::RefuseLayout(std::string_view reason) {
  return worker::FailRound(channel_, ErrorKind::kLayout,
                           reason.empty() ? "it has no declaration" : std::string(reason));
}

absl::StatusOr<CompletedLoss> Group::CompleteLoss(const LossTerms& terms, std::string_view tag) {
  const absl::StatusOr<LossTotals> totals = ReduceTerms(terms);
  if (!totals.ok()) return Abort(std::string{totals.status().message()});
  return CompleteTotals(*totals, tag);
}

absl::StatusOr<CompletedLoss> Group::CompleteTotals(const LossTotals& totals,
                                                    std::string_view tag) {
  if (auto problem = CheckLoss(totals)) return Abort(*problem);
  v1::Contribution contribution;
  proto::Encode(totals, *contribution.mutable_complete_loss()->mutable_loss());
  const absl::StatusOr<v1::Result> result =
      worker::RunTagged(channel_, std::move(contribution), tag);
  if (!result.ok()) return result.status();
  if (!result->has_loss()) return worker::MalformedReply("complete_loss");
  const v1::GlobalLoss& global = result->loss();
  return CompletedLoss{totals.sum.ToDouble(), totals.weight.ToDouble(), global.sum(),
                       global.weight(),       global.count(),           global.mean()};
}

absl::StatusOr<std::vector<bool>> Group::AgreeScope(std::span<const ScopeRecord> records,
                                                    std::string_view tag) {
  if (auto problem = CheckScope(records)) return Abort(*problem);
  v1::Contribution contribution;
  v1::AgreeScope& scope = *contribution.mutable_agree_scope();
  for (const ScopeRecord& record : records) proto::Encode(record, *scope.add_records());
  const absl::StatusOr<v1::Result> result =
      worker::RunTagged(channel_, std::move(contribution), tag);
  if (!result.ok()) return result.status();
  const auto& needed = result->scope().needed();
  if (static_cast<size_t>(needed.size()) != records.size()) {
    return worker::MalformedReply("agree_scope");
  }
  return std::vector<bool>(needed.begin(), needed.end());
}

}  // namespace gradcoord
