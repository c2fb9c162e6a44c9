#include "operations/layout_rules.h"

#include <algorithm>
#include <iterator>
#include <map>

#include "gradcoord/core/ranks_by_claim.h"
#include "gradcoord/core/text.h"

namespace gradcoord::server {
namespace {

using std::to_string;
using Holders = std::span<const Holder>;

std::string Shards(std::span<const int> indices) {
  return (indices.size() == 1 ? "shard " : "shards ") + FormatRuns(indices);
}

std::string Times(size_t count) {
  return count == 1 ? "once" : count == 2 ? "twice" : to_string(count) + " times";
}

class Rules {
 public:
  Rules(const DeclaredPartition& partition, const GroupContext& group)
      : partition_(partition), group_(group) {}

  std::optional<Error> Check() const {
    if (!partition_.dissenters.empty()) return Disagreement();
    std::optional<Error> error;
    size_t copies = 0;
    ForEachRun(partition_.holders, &Holder::shard_world, [&](Holders world) {
      if (!error) error = CheckCoverage(world);
      if (!error) error = CheckElements(world);
      copies += world.size() / world[0].shard_world;
    });
    return error ? error : CheckCopies(copies);
  }

 private:
  // The error of `holders`, whose names go between the two parts of its message.
  Error Blame(const std::string& opening, Holders holders, const std::string& ending) const {
    const std::vector<int> ranks = group_.RanksOf(holders);
    return {ErrorKind::kLayout, opening + group_.roster.Name(ranks) + ending, ranks};
  }

  Error Disputed(const RanksByClaim& claims, const std::string& opening, const char* remedy) const {
    const std::vector<RanksByClaim::Entry> sorted = claims.Sorted();
    const std::string story = RanksByClaim::Tell(sorted, [&](const RanksByClaim::Entry& entry) {
      return group_.roster.Name(entry.ranks) + " gave " + entry.claim;
    });
    return {ErrorKind::kLayout, opening + story + ". " + remedy, RanksByClaim::AtFault(sorted)};
  }

  Error Disagreement() const {
    const Shard& first = partition_.first;
    bool shape = false;
    bool replicas = false;
    bool frozen = false;
    for (const auto& [member, shard] : partition_.dissenters) {
      shape = shape || shard.shape != first.shape;
      replicas = replicas || shard.replicas != first.replicas;
      frozen = frozen || shard.frozen != first.frozen;
    }
    const auto claim = [&](const Shard& shard) {
      std::string text;
      if (shape) text += " shape=" + FormatShape(shard.shape);
      if (replicas) text += " replicas=" + to_string(shard.replicas);
      if (frozen) text += shard.frozen ? " frozen=true" : " frozen=false";
      return text.substr(1);
    };
    RanksByClaim claims;
    const std::string first_claim = claim(first);
    for (const Holder& h : partition_.holders) claims.Add(first_claim, group_.ranks[h.member]);
    for (const auto& [member, shard] : partition_.dissenters) {
      claims.Add(claim(shard), group_.ranks[member]);
    }
    return Disputed(claims, "is declared in different ways: ",
                    "Its holders must agree on replicas, frozen and the shape, which is that of "
                    "the whole partition; different slices need different names.");
  }

  // Copies may differ in shard_world. But where they are incomplete, and the holders are just
  // enough for the commonest value, it is the other values that are wrong.
  std::optional<Error> OddShardWorld() const {
    const Holders all = partition_.holders;
    Holders commonest;
    ForEachRun(all, &Holder::shard_world, [&](Holders world) {
      if (world.size() > commonest.size()) commonest = world;
    });
    const auto needed = static_cast<size_t>(partition_.first.replicas) * commonest[0].shard_world;
    if (commonest.size() == all.size() || all.size() != needed) return std::nullopt;
    RanksByClaim claims;
    for (const Holder& h : all) {
      claims.Add("shard_world=" + to_string(h.shard_world), group_.ranks[h.member]);
    }
    return Disputed(
        claims, "has an incomplete copy: ", "The shards of one copy must agree on shard_world.");
  }

  // Every index below shard_world must be held equally often.
  std::optional<Error> CheckCoverage(Holders world) const {
    const int shard_world = world[0].shard_world;
    std::map<size_t, int> indices_held;  // By how many hold them.
    ForEachRun(world, &Holder::shard_rank, [&](Holders same) { ++indices_held[same.size()]; });
    if (indices_held.begin()->second == shard_world) return std::nullopt;
    if (auto error = OddShardWorld()) return error;

    // Take the declared count as the right one if it fits at all, and else the commonest.
    size_t usual = partition_.first.replicas;
    if (!indices_held.contains(usual) && world.size() != usual * shard_world) {
      usual =
          std::ranges::max_element(indices_held, {}, [](auto& held) { return held.second; })->first;
    }
    std::vector<size_t> times_held(shard_world);
    for (const Holder& h : world) ++times_held[h.shard_rank];
    std::vector<int> doubled;
    std::vector<int> scarce;
    for (int index = 0; index < shard_world; ++index) {
      if (times_held[index] > usual) doubled.push_back(index);
      if (times_held[index] < usual) scarce.push_back(index);
    }

    const std::string opening = "has shard_world=" + to_string(shard_world) + ", but ";
    const std::string lack =
        usual == 1 ? "nobody holds " + Shards(scarce)
                   : "fewer than " + to_string(usual) + " ranks hold " + Shards(scarce);
    const std::string rule = ". Each shard_rank from 0 to " + to_string(shard_world - 1) +
                             " must be declared " + Times(usual) + ".";
    if (doubled.empty()) {
      return Shortfall(opening + lack + "; the partition is declared by ",
                       usual * shard_world - world.size(), rule);
    }
    std::vector<Holder> doubled_holders(world.begin(), world.end());
    std::erase_if(doubled_holders, [&](auto& h) { return times_held[h.shard_rank] <= usual; });
    return Blame(opening + Shards(doubled) + (doubled.size() == 1 ? " is" : " are") +
                     " declared more than " + Times(usual) + ", by ",
                 doubled_holders, (scarce.empty() ? "" : ", and " + lack) + rule);
  }

  // Holders of one index own equally many elements, and the indices total the shape.
  std::optional<Error> CheckElements(Holders world) const {
    std::optional<Error> error;
    int64_t total = 0;
    ForEachRun(world, &Holder::shard_rank, [&](Holders same) {
      total += same[0].elements;
      const auto differs = [&](const Holder& h) { return h.elements != same[0].elements; };
      if (error || std::ranges::none_of(same, differs)) return;
      RanksByClaim claims;
      for (const Holder& h : same) {
        claims.Add("elements=" + to_string(h.elements), group_.ranks[h.member]);
      }
      error = Disputed(claims,
                       "has copies of shard " + to_string(same[0].shard_rank) + " of " +
                           to_string(same[0].shard_world) + " that differ in size: ",
                       "Holders of one shard must own the same elements.");
    });
    const int64_t expected = TotalElements(partition_.first);
    if (error || total == expected) return error;
    return Blame(
        "has the shape " + FormatShape(partition_.first.shape) + ", which is " +
            to_string(expected) +
            " elements, but with shard_world=" + to_string(world[0].shard_world) + " one copy on ",
        world,
        " has " + to_string(total) + ". Give as `elements` what each shard owns, without padding.");
  }

  std::optional<Error> CheckCopies(size_t copies) const {
    const auto replicas = static_cast<size_t>(partition_.first.replicas);
    if (copies == replicas) return std::nullopt;
    const std::string opening =
        "declares replicas=" + to_string(replicas) + " but " + to_string(copies) +
        (copies == 1 ? " complete copy is" : " complete copies are") + " held, by ";
    if (copies < replicas) {
      return Shortfall(opening, (replicas - copies) * partition_.holders[0].shard_world,
                       ". Declare it on every rank that holds it, or declare replicas=" +
                           to_string(copies) + ".");
    }
    return Blame(opening, partition_.holders,
                 ". If they are copies, declare replicas=" + to_string(copies) +
                     "; if they are different slices, give them different names.");
  }

  // `lacking` more holders are needed. If just so many members hold nothing, they are suspects too.
  Error Shortfall(const std::string& opening, size_t lacking, const std::string& remedy) const {
    std::vector<int> ranks = group_.RanksOf(partition_.holders);
    std::string message = opening + group_.roster.Name(ranks);
    if (ranks.size() + lacking == group_.ranks.size()) {
      std::vector<int> absent;
      std::ranges::set_difference(group_.ranks, ranks, std::back_inserter(absent));
      message += ", and not by " + group_.roster.Name(absent);
      if (absent.size() == ranks.size()) {
        ranks = group_.ranks;
      } else if (absent.size() < ranks.size()) {
        ranks = std::move(absent);
      }
    }
    return {ErrorKind::kLayout, message + remedy, std::move(ranks)};
  }

  const DeclaredPartition& partition_;
  const GroupContext& group_;
};

}  // namespace

std::optional<Error> CheckPartition(const DeclaredPartition& partition, const GroupContext& group) {
  return Rules(partition, group).Check();
}

}  // namespace gradcoord::server
