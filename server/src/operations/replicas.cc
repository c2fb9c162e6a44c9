#include "operations/replicas.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <string>
#include <utility>

#include "gradcoord/core/ranks_by_claim.h"
#include "gradcoord/core/sketch.h"
#include "gradcoord/core/text.h"

namespace gradcoord::server {
namespace {

using Holders = std::span<const Holder>;

// Differences under this share of the global norm cannot matter to a step.
constexpr double kNegligible = 1e-6;

// Weights for one partition, from SplitMix64 seeded with the epoch and the name.
class WeightSource {
 public:
  WeightSource(uint64_t epoch, const std::string& name) : state_(epoch) {
    for (const char c : name) state_ = Mix() ^ static_cast<unsigned char>(c);
  }

  // The next of a set that must total zero; `total` is that of the earlier ones.
  uint64_t Next(uint64_t& total, bool last) {
    const uint64_t weight = last ? sketch::Negate(total) : 1 + Mix() % (sketch::kPrime - 1);
    total = sketch::Add(total, weight);
    return weight;
  }

 private:
  uint64_t Mix() {
    uint64_t z = state_ += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
  }

  uint64_t state_;
};

// Something that should equal its peers: one holder's shard, or the copies of one shard_world.
struct Copy {
  double norm;  // As a share of the global norm, which keeps it inside float64.
  size_t votes;
  Holders holders;
};

struct Finding {
  double gap = 0;  // Between the extreme norms.
  std::string subject;
  Copy odd;
  Copy usual;
  std::vector<int> ranks;
  bool majority = false;
};

// The arguments of CompareCopies, and its steps.
struct Comparison {
  std::span<const std::vector<WideFloat>> squares;
  WideFloat global_squares;
  double tolerance;
  const GroupContext& group;
  std::vector<Copy> shards;  // Kept from one check to the next, to spare allocations.

  // The first difference in the partition, or nothing.
  std::optional<Finding> Check(const ComparedPartition& partition) {
    std::optional<Finding> finding;
    std::vector<Copy> worlds;
    ForEachRun(partition.holders, &Holder::shard_world, [&](Holders world) {
      double total = 0;
      ForEachRun(world, &Holder::shard_rank, [&](Holders same) {
        shards.clear();
        for (const Holder& holder : same) {
          const double share = (squares[holder.member][holder.slot] / global_squares).ToDouble();
          total += share / static_cast<double>(same.size());
          // An honest share is at most the replica count; the cap keeps the rest finite.
          shards.push_back({std::sqrt(std::min(share, 1e300)), 1, {&holder, 1}});
        }
        if (finding || !(finding = FindOdd(shards)) || same[0].shard_world == 1) return;
        finding->subject = "shard " + std::to_string(same[0].shard_rank) + " of ";
      });
      worlds.push_back(
          {std::sqrt(std::min(total, 1e300)), world.size() / world[0].shard_world, world});
    });
    if (!finding) finding = FindOdd(worlds);
    if (finding) finding->subject += "partition " + Quote(partition.name);
    return finding;
  }

  std::string Tell(const Finding& finding) const {
    int digits = 6;  // Or as many as it takes to show the difference.
    const auto norm = [&](const Copy& copy) {
      char text[32];
      std::snprintf(text, sizeof text, "%.*g", digits,
                    (WideFloat(copy.norm) * global_squares.Sqrt()).ToDouble());
      return std::string(text);
    };
    while (digits < 17 && norm(finding.odd) == norm(finding.usual)) ++digits;
    const auto side = [&](const Copy& copy) {
      return norm(copy) + " on " + group.roster.Name(group.RanksOf(copy.holders));
    };
    std::string text = "copies of " + finding.subject + " differ: the norm is " +
                       side(finding.odd) + ", but " + side(finding.usual) +
                       (finding.majority ? ", as on most ranks. " : ". ");
    if (std::min(finding.odd.norm, finding.usual.norm) == 0) {
      return text + "A norm of 0 usually means that a copy has no gradient; every copy needs one.";
    }
    if (finding.majority) {
      return text +
             "Check that the odd copy takes part in the gradient's sum, and that nothing "
             "changes it afterwards.";
    }
    return text +
           "If they are copies, sum the gradient across them before the step; if they are "
           "different slices, give them different names.";
  }

  bool Differ(double a, double b) const {
    return std::abs(a - b) > std::max(tolerance * std::max(a, b), kNegligible);
  }

  std::optional<Finding> FindOdd(std::vector<Copy>& copies) const {
    const auto lower = [](const Copy& a, const Copy& b) { return a.norm < b.norm; };
    const auto [low, high] = std::minmax_element(copies.begin(), copies.end(), lower);
    if (!Differ(low->norm, high->norm)) return std::nullopt;
    std::stable_sort(copies.begin(), copies.end(), lower);

    size_t votes = 0;
    for (const Copy& copy : copies) votes += copy.votes;
    // If most copies agree, the median is one of them.
    const Copy* median = copies.data();
    for (size_t below = median->votes; 2 * below <= votes; below += median->votes) ++median;
    std::vector<Holder> odd;
    size_t odd_votes = 0;
    for (const Copy& copy : copies) {
      if (!Differ(copy.norm, median->norm)) continue;
      odd.insert(odd.end(), copy.holders.begin(), copy.holders.end());
      odd_votes += copy.votes;
    }

    Finding finding{copies.back().norm - copies.front().norm, "", copies.front(), copies.back()};
    finding.majority = odd_votes > 0 && 2 * odd_votes < votes;
    if (finding.majority) {
      if (!Differ(finding.odd.norm, median->norm)) finding.odd = copies.back();
      finding.usual = *median;
    } else {
      for (const Copy& c : copies) odd.insert(odd.end(), c.holders.begin(), c.holders.end());
    }
    finding.ranks = group.RanksOf(odd);
    return finding;
  }
};

}  // namespace

std::vector<std::vector<uint64_t>> SketchWeights(const Layout& layout, uint64_t epoch) {
  std::vector<std::vector<uint64_t>> weights;
  weights.reserve(layout.compared_counts.size());
  for (const int count : layout.compared_counts) weights.emplace_back(count);

  // Holders of one shard cancel each other. The first holder of each shard also carries its
  // shard_world's weight, so that whole copies which are sharded differently cancel too.
  for (const ComparedPartition& partition : layout.compared) {
    WeightSource source(epoch, partition.name);
    uint64_t worlds_total = 0;
    ForEachRun(partition.holders, &Holder::shard_world, [&](Holders world) {
      const uint64_t extra = source.Next(worlds_total, &world.back() == &partition.holders.back());
      ForEachRun(world, &Holder::shard_rank, [&](Holders same) {
        uint64_t total = 0;
        for (const Holder& holder : same) {
          const uint64_t weight = source.Next(total, &holder == &same.back());
          weights[holder.member][holder.slot] =
              &holder == &same.front() ? sketch::Add(weight, extra) : weight;
        }
      });
    });
  }
  return weights;
}

std::optional<Error> CompareCopies(const Layout& layout,
                                   std::span<const std::vector<WideFloat>> squares,
                                   WideFloat global_squares, double tolerance,
                                   const GroupContext& group) {
  if (global_squares.is_zero()) return std::nullopt;
  Comparison comparison{squares, global_squares, tolerance, group};
  std::optional<Finding> worst;
  std::vector<int> ranks;
  size_t partitions = 0;
  for (const ComparedPartition& partition : layout.compared) {
    std::optional<Finding> finding = comparison.Check(partition);
    if (!finding) continue;
    ++partitions;
    ranks.insert(ranks.end(), finding->ranks.begin(), finding->ranks.end());
    if (!worst || finding->gap > worst->gap) worst = std::move(finding);
  }
  if (!worst) return std::nullopt;

  Error error{ErrorKind::kReplica, comparison.Tell(*worst), Ascending(std::move(ranks))};
  if (partitions > 1) {
    error.message += " In all, " + std::to_string(partitions) + " partitions differ, on " +
                     FormatRanks(error.ranks) + ".";
  } else if (error.ranks.size() > 2 || (worst->majority && error.ranks.size() > 1)) {
    error.message += " It differs on " + FormatRanks(error.ranks) + ".";
  }
  return error;
}

}  // namespace gradcoord::server
