#include "operations/replicas.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <string>
#include <utility>

#include "gradcoord/core/ranks_by_claim.h"
#include "gradcoord/core/text.h"

namespace gradcoord::server {
namespace {

using Holders = std::span<const Holder>;

// Wider than any sum of squares, and narrow enough that exponents never overflow.
constexpr int kMaxSumExponent = 4096;

// Something that should equal its peers: one holder's shard, or the copies of one shard_world.
struct Copy {
  double norm = 0;  // As a share of the global norm, which keeps it inside float64.
  size_t votes = 1;
  Holders holders;
  // Directions compare only where elements lie in the same order.
  std::optional<uint32_t> order;
  sketch::SignedSums direction{};
};

// Only the part that is due to their directions is an estimate.
double Distance(const Copy& a, const Copy& b) {
  const bool comparable = a.order && a.order == b.order;
  const double turn = comparable ? sketch::Norm(sketch::Plus(a.direction, -1, b.direction)) : 0;
  return std::hypot(a.norm - b.norm, std::sqrt(a.norm * b.norm) * turn);
}

const Copy& FarthestFrom(const Copy& from, const std::vector<Copy>& copies) {
  return *std::ranges::max_element(copies, {}, [&](const Copy& c) { return Distance(from, c); });
}

struct Difference {
  std::string subject;
  Copy odd;
  Copy usual;
  std::vector<int> ranks;
  bool majority = false;

  double distance() const { return Distance(odd, usual); }
};

// The arguments of Copies::Compare, and its steps.
struct Comparison {
  std::span<const std::vector<Copies::Report>> reports;
  WideFloat global_squares;
  double tolerance;
  const GroupContext& group;
  std::vector<Copy> shards;  // Kept from one check to the next, to spare allocations.

  // The first difference in the partition, or nothing.
  std::optional<Difference> Check(const ComparedPartition& partition) {
    std::optional<Difference> found;
    std::vector<Copy> worlds;
    ForEachRun(partition.holders, &Holder::shard_world, [&](Holders world) {
      Copy& whole = worlds.emplace_back(Copy{0, world.size() / world[0].shard_world, world});
      if (partition.flat) whole.order = 0;
      sketch::SignedSums sums{};
      ForEachRun(world, &Holder::shard_rank, [&](Holders same) {
        shards.clear();
        for (const Holder& holder : same) {
          const Copy& shard = shards.emplace_back(CopyOf(holder));
          const double share = shard.norm / static_cast<double>(same.size());
          whole.norm += shard.norm * share;
          sums = sketch::Plus(sums, share, shard.direction);
          if (shard.order != 0U) whole.order.reset();
        }
        if (found || !(found = FindOdd(shards)) || same[0].shard_world == 1) return;
        found->subject = "shard " + std::to_string(same[0].shard_rank) + " of ";
      });
      whole.norm = std::sqrt(whole.norm);
      if (whole.norm > 0) whole.direction = sketch::Plus({}, 1 / whole.norm, sums);
    });
    if (!found) found = FindOdd(worlds);
    if (found) found->subject += "partition " + Quote(partition.name);
    return found;
  }

  std::string Tell(const Difference& found) const {
    const auto& [subject, odd, usual, ranks, majority] = found;
    const double larger = std::max(odd.norm, usual.norm);
    const bool by_norm = IsFar(std::abs(odd.norm - usual.norm), larger);
    int digits = 6;  // Or as many as it takes to show the difference.
    const auto norm = [&](const Copy& copy) {
      return FormatDigits((WideFloat(copy.norm) * global_squares.Sqrt()).ToDouble(), digits);
    };
    while (by_norm && digits < 17 && norm(odd) == norm(usual)) ++digits;
    const auto side = [&](const Copy& copy) {
      return norm(copy) + " on " + group.roster.Name(group.RanksOf(copy.holders));
    };
    std::string text = "copies of " + subject + " differ";
    if (!by_norm) text += " by about " + FormatDigits(found.distance() / larger, 2) + " of a norm";
    text += ": the norm is " + side(odd) + (by_norm ? ", but " : ", and ") + side(usual) +
            (majority ? ", as on most ranks. " : ". ");
    if (std::min(odd.norm, usual.norm) == 0) {
      return text + "A norm of 0 usually means that a copy has no gradient; every copy needs one.";
    }
    if (majority) {
      return text +
             "Check that the odd copy takes part in the gradient's sum, and that nothing "
             "changes it afterwards.";
    }
    return text +
           "If they are copies, sum the gradient across them before the step; if they are "
           "different slices, give them different names.";
  }

  Copy CopyOf(const Holder& holder) const {
    const auto& [squares, content] = reports[holder.member][holder.slot];
    // An honest share is at most the replica count; the cap keeps the rest finite.
    Copy copy{std::sqrt(std::min((squares / global_squares).ToDouble(), 1e100)), 1, {&holder, 1}};
    if (content == nullptr) return copy;
    copy.order = content->order;
    std::ranges::copy(content->direction, copy.direction.begin());
    return copy;
  }

  bool IsFar(double distance, double norm) const {
    return distance > std::max(tolerance * norm, kNegligibleShare);
  }

  bool Differ(const Copy& a, const Copy& b) const {
    return IsFar(Distance(a, b), std::max(a.norm, b.norm));
  }

  // If most copies agree, this is one of them: Boyer and Moore's vote.
  const Copy& Usual(const std::vector<Copy>& copies) const {
    const Copy* usual = copies.data();
    int64_t lead = 0;
    for (const Copy& copy : copies) {
      lead += (Differ(copy, *usual) ? -1 : 1) * static_cast<int64_t>(copy.votes);
      if (lead < 0) usual = &copy;
      lead = std::abs(lead);
    }
    return *usual;
  }

  std::optional<Difference> FindOdd(const std::vector<Copy>& copies) const {
    const Copy& usual = Usual(copies);
    const Copy& far = FarthestFrom(usual, copies);
    const Copy& opposite = FarthestFrom(far, copies);
    if (!Differ(far, opposite) && !Differ(far, usual)) return std::nullopt;

    std::vector<Holder> odd;
    size_t votes = 0;
    size_t odd_votes = 0;
    for (const Copy& copy : copies) {
      votes += copy.votes;
      if (!Differ(copy, usual)) continue;
      odd.insert(odd.end(), copy.holders.begin(), copy.holders.end());
      odd_votes += copy.votes;
    }
    if (Differ(far, usual) && 2 * odd_votes < votes) {
      return Difference{"", far, usual, group.RanksOf(odd), true};
    }
    for (const Copy& copy : copies) odd.insert(odd.end(), copy.holders.begin(), copy.holders.end());
    const bool ascending = std::pair(far.norm, &far) < std::pair(opposite.norm, &opposite);
    return Difference{"", ascending ? far : opposite, ascending ? opposite : far,
                      group.RanksOf(odd)};
  }
};

}  // namespace

std::optional<Error> Copies::Add(int member, const v1::ShardSums& sums) {
  const int count = layout_.compared_counts[member];
  const int described = sums.checksums().empty() ? 0 : count;
  const auto outside = [](int e) { return e < -kMaxSumExponent || e > kMaxSumExponent; };
  if (sums.mantissas_size() != count || sums.exponents_size() != count ||
      sums.checksums_size() != described || sums.orders_size() != described ||
      sums.directions_size() != described * sketch::kBuckets ||
      std::ranges::any_of(sums.exponents(), outside)) {
    return ArgumentError("its shard sums are malformed");
  }
  identical_ = identical_ && sums.identical();
  if (auto fault = memory_.Grow(count * sizeof(Report))) return fault;
  std::vector<Report>& reports = reports_[member];
  reports.reserve(count);
  for (int i = 0; i < count; ++i) {
    reports.push_back({WideFloat::FromInteger(sums.mantissas(i), sums.exponents(i)), nullptr});
    if (described == 0) continue;
    Content content{sums.orders(i), {}};
    std::copy_n(sums.directions().begin() + i * ptrdiff_t{sketch::kBuckets}, sketch::kBuckets,
                content.direction.begin());
    if (!std::ranges::all_of(content.direction, [](float x) { return std::isfinite(x); })) continue;
    const auto [entry, is_new] =
        contents_.try_emplace({sums.checksums(i), sums.mantissas(i), content.order}, content);
    if (auto fault = memory_.Grow(is_new ? kMapEntryBytes + sizeof(Content) : 0)) return fault;
    reports.back().content = &entry->second;
  }
  return std::nullopt;
}

std::optional<Error> Copies::Compare(WideFloat global_squares, double tolerance) const {
  if (global_squares.is_zero()) return std::nullopt;
  Comparison comparison{reports_, global_squares, tolerance, group_};
  std::optional<Difference> worst;
  std::vector<int> ranks;
  size_t partitions = 0;
  for (const ComparedPartition& partition : layout_.compared) {
    std::optional<Difference> found = comparison.Check(partition);
    if (!found) continue;
    ++partitions;
    ranks.insert(ranks.end(), found->ranks.begin(), found->ranks.end());
    if (!worst || found->distance() > worst->distance()) worst = std::move(found);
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

std::optional<Error> Copies::CompareBits() const {
  std::optional<Error> error;
  const auto content = [&](const Holder& h) { return reports_[h.member][h.slot].content; };
  for (const ComparedPartition& partition : layout_.compared) {
    if (error || !identical_) break;
    ForEachRun(partition.holders, &Holder::shard_world, [&](Holders world) {
      ForEachRun(world, &Holder::shard_rank, [&](Holders same) {
        const Content* first = content(same[0]);
        const auto is_comparable = [&](const Content* c) { return c && c->order == first->order; };
        const auto is_first = [&](const Content* c) { return c == first; };
        if (error || !std::ranges::all_of(same, is_comparable, content)) return;
        if (std::ranges::all_of(same, is_first, content)) return;
        RanksByClaim claims;
        for (const Holder& holder : same) {
          claims.Add(std::to_string(reinterpret_cast<uintptr_t>(content(holder))),
                     group_.ranks[holder.member]);
        }
        const std::vector<int> odd = RanksByClaim::AtFault(claims.Sorted());
        error = {ErrorKind::kReplica,
                 "copies of partition " + Quote(partition.name) +
                     " should have the same bits, but differ slightly on " +
                     group_.roster.Name(odd) +
                     ". Unless your code changes them there, suspect the memory or the network.",
                 odd};
      });
    });
  }
  return error;
}

}  // namespace gradcoord::server
