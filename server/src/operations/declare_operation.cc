#include <algorithm>
#include <set>
#include <tuple>
#include <unordered_map>
#include <utility>

#include "gradcoord/core/limits.h"
#include "gradcoord/core/ranks_by_claim.h"
#include "gradcoord/core/text.h"
#include "gradcoord/proto/convert.h"
#include "operations/layout_rules.h"
#include "operations/operation.h"
#include "operations/sketch_weights.h"

namespace gradcoord::server {
namespace {

// Past this many wrong partitions the rest are not looked at, which bounds the work of blaming.
constexpr size_t kExaminedFaults = 32;

size_t BytesOf(const Shard& shard) {
  return sizeof(Shard) + shard.name.size() + shard.shape.size() * sizeof(int64_t);
}

class Declare final : public Operation {
 public:
  explicit Declare(GroupContext& group)
      : Operation(group, Use::kLasting), compared_counts_(group.ranks.size()) {}

  std::optional<Error> Add(int member, const v1::Contribution& contribution) override {
    std::vector<Shard> shards;
    shards.reserve(std::min<size_t>(contribution.declare().shards_size(), limits::kShardsPerRank));
    for (const v1::Shard& shard : contribution.declare().shards()) {
      shards.push_back(proto::Decode(shard));
      if (shards.size() > limits::kShardsPerRank) break;
    }
    if (auto problem = CheckShards(shards)) return Error{ErrorKind::kLayout, *problem};
    for (Shard& shard : shards) {
      if (auto fault = AddShard(member, std::move(shard))) return fault;
    }
    return std::nullopt;
  }

  Outcome Finish() override {
    // By name, so that the error does not depend on who came first.
    std::vector<DeclaredPartition*> sorted;
    sorted.reserve(partitions_.size());
    for (auto& [name, partition] : partitions_) sorted.push_back(&partition);
    std::ranges::sort(sorted, {}, [](auto* partition) { return std::tie(partition->first.name); });
    const auto order = [](const Holder& h) {
      return std::tie(h.shard_world, h.shard_rank, h.member);
    };
    for (DeclaredPartition* partition : sorted) std::ranges::sort(partition->holders, {}, order);
    if (auto error = Check(sorted)) {
      error->message = "layout of " + group_.title + " is wrong: " + error->message;
      return {.error = std::move(error)};
    }
    return Accept(sorted);
  }

 private:
  std::optional<Error> AddShard(int member, Shard shard) {
    auto found = partitions_.find(shard.name);
    if (found == partitions_.end()) {
      if (auto fault = memory_.Grow(2 * BytesOf(shard) + sizeof(DeclaredPartition))) {
        return fault;
      }
      found = partitions_.emplace(shard.name, DeclaredPartition{.first = shard}).first;
      replica_counts_.insert(shard.replicas);
    }
    DeclaredPartition& partition = found->second;
    const Shard& first = partition.first;
    const bool agrees = shard.shape == first.shape && shard.replicas == first.replicas &&
                        shard.frozen == first.frozen;
    // Twice, because a vector that grows can leave as much unused.
    if (auto fault = memory_.Grow(2 * (agrees ? sizeof(Holder) : BytesOf(shard)))) return fault;
    if (agrees) {
      partition.flat = partition.flat && !shard.elements;
      const int slot = IsCompared(shard) ? compared_counts_[member]++ : 0;
      partition.holders.push_back(
          {shard.shard_world, shard.shard_rank, member, slot, OwnedElements(shard)});
    } else {
      partition.dissenters.emplace_back(member, std::move(shard));
    }
    return std::nullopt;
  }

  std::optional<Error> Check(const std::vector<DeclaredPartition*>& sorted) const {
    std::optional<Error> first;
    std::vector<int> ranks;
    size_t wrong = 0;
    for (const DeclaredPartition* partition : sorted) {
      std::optional<Error> error = CheckPartition(*partition, group_);
      if (!error) continue;
      ranks.insert(ranks.end(), error->ranks.begin(), error->ranks.end());
      if (!first) {
        first = std::move(error);
        first->message = "partition " + Quote(partition->first.name) + " " + first->message;
      }
      if (++wrong == kExaminedFaults) break;
    }
    if (first && wrong > 1) {
      first->ranks = Ascending(std::move(ranks));
      first->message += (wrong == kExaminedFaults ? " At least " : " In all, ") +
                        std::to_string(wrong) + " partitions are wrong, on " +
                        FormatRanks(first->ranks) + ".";
    }
    if (!first && replica_counts_.size() > limits::kReplicaCounts) {
      return Error{ErrorKind::kLayout,
                   "it has " + std::to_string(replica_counts_.size()) +
                       " different values of replicas; the limit is " +
                       std::to_string(limits::kReplicaCounts) + ".",
                   group_.ranks};
    }
    return first;
  }

  Outcome Accept(const std::vector<DeclaredPartition*>& sorted) {
    auto layout = std::make_shared<Layout>(group_.budget);
    layout->compared_counts = std::move(compared_counts_);
    layout->replica_counts.assign(replica_counts_.begin(), replica_counts_.end());
    layout->memory.Force(sizeof(Layout) + group_.ranks.size() * sizeof(int));
    for (DeclaredPartition* partition : sorted) {
      if (!IsCompared(partition->first)) continue;
      layout->memory.Force(sizeof(ComparedPartition) + partition->first.name.size() +
                           partition->holders.capacity() * sizeof(Holder));
      layout->compared.push_back(
          {partition->first.name, std::move(partition->holders), partition->flat});
    }
    std::vector<v1::Declared> weights = SketchWeights(*layout, group_.roster.epoch());
    const uint64_t id = group_.layouts.Add(std::move(layout), group_.budget.limit() / 4);

    Outcome outcome;
    for (v1::Declared& declared : weights) {
      declared.set_layout(id);
      declared.set_checks_content(true);
      *outcome.results.emplace_back().mutable_declared() = std::move(declared);
    }
    return outcome;
  }

  std::unordered_map<std::string, DeclaredPartition> partitions_;
  std::vector<int> compared_counts_;
  std::set<uint32_t> replica_counts_;
};

}  // namespace

std::unique_ptr<Operation> MakeDeclare(GroupContext& group) {
  return std::make_unique<Declare>(group);
}

}  // namespace gradcoord::server
