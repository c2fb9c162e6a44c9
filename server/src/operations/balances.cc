#include "operations/balances.h"

#include <algorithm>
#include <cmath>

#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"

namespace gradcoord::server {
namespace {

using sketch::SignedSums;

constexpr size_t kOthersNamed = 4;
// What is left of a vector that is a multiple of another, as a share of it.
constexpr double kParallel = 0.05;

constexpr char kAdvice[] = " A gradient that you change on purpose must be listed as `edited`.";

std::optional<SignedSums> Decode(const google::protobuf::RepeatedField<double>& values) {
  if (values.size() != sketch::kBuckets) return std::nullopt;
  SignedSums sums;
  std::ranges::copy(values, sums.begin());
  return sums;
}

// For sorting. NaN is the largest.
double Size(const SignedSums& sums) {
  const double norm = sketch::Norm(sums);
  return std::isnan(norm) ? HUGE_VAL : norm;
}

// The factor, if `a` is a multiple of `b`.
std::optional<double> Multiple(const SignedSums& a, const SignedSums& b) {
  const double ratio = sketch::Dot(a, b) / sketch::Dot(b, b);
  const double rest = sketch::Norm(sketch::Plus(a, -ratio, b));
  return rest <= kParallel * sketch::Norm(a) ? std::optional(ratio) : std::nullopt;
}

std::string Diagnose(const SignedSums& arrived, const SignedSums& produced) {
  if (!std::isfinite(sketch::Norm(produced))) {
    return "that was not finite. Something has replaced its NaN or infinity, or dropped it.";
  }
  if (sketch::Norm(produced) == 0) {
    return "that was nothing. It may be left from an earlier step, or belong to another "
           "partition.";
  }
  if (sketch::Norm(arrived) == 0) {
    return "it is missing or zero, a ratio of 0. Likely causes: a zero_grad() inside the window, "
           "an optimizer that runs in backward, or an engine that keeps gradients to itself or has "
           "dropped a bucket.";
  }
  const double ratio = sketch::Dot(arrived, produced) / sketch::Dot(produced, produced);
  const SignedSums gap = sketch::Plus(arrived, -1, produced);
  if (!Multiple(gap, produced)) {
    return "the ratio is about " + FormatDigits(ratio, 2) + ", and the difference about " +
           FormatDigits(sketch::Norm(gap) / sketch::Norm(produced), 2) +
           " of its norm. Likely causes: a zero_grad() inside the window, which loses some "
           "microbatches; a rank that was left out of the sum; or a bucket that is stale or "
           "another's.";
  }
  return "it is " + FormatDigits(ratio, 3) + " times that. Likely causes: " +
         (ratio < 1 ? "an engine that averages, such as a wrapper or a schedule that the step was "
                      "not given, or one with a divide factor; or gradients that were clipped or "
                      "unscaled before the step."
                    : "gradients that were summed across ranks twice, or scaled before the step.");
}

}  // namespace

std::optional<std::string> Balances::Add(const v1::Balance& balance) {
  checked_ &= balance.sets();
  terms_ = std::max(terms_, static_cast<double>(balance.terms()));
  warns_ = warns_ && balance.warn();
  for (const v1::Balance::Total& total : balance.totals()) {
    const std::optional<SignedSums> gap = Decode(total.gap());
    if (!gap || total.set() >= sketch::kBalanceSets) return "a total of its balance is no set's";
    sets_.resize(sketch::kBalanceSets);
    Set& set = sets_[total.set()];
    set = {sketch::Plus(set.gap, 1, *gap), set.variance + total.variance()};
  }
  return std::nullopt;
}

bool Balances::Differ(const GradientTotals& gradients) {
  if (sets_.empty()) return false;
  negligible_ = kNegligibleShare * SumOfQuotients(gradients.squares).Sqrt().ToDouble();
  for (int i = 0; i < sketch::kBalanceSets; ++i) {
    if ((checked_ >> i & 1) == 0 || IsRounding(sets_[i].gap, sets_[i].variance, 0)) continue;
    if (differing_ == 0 || Size(sets_[i].gap) > Size(sets_[worst_].gap)) worst_ = i;
    differing_ |= uint32_t{1} << i;
  }
  return differing_ != 0;
}

std::optional<Error> Balances::AddDetails(int member, const v1::ShardSums& sums) {
  has_all_details_ = has_all_details_ && !sums.balances_left_out();
  for (const v1::PartitionBalance& part : sums.balances()) {
    const int set = sketch::BalanceSetOf(part.name());
    if ((differing_ >> set & 1) == 0) continue;
    const std::optional<SignedSums> produced = Decode(part.produced());
    const std::optional<SignedSums> arrived = Decode(part.arrived());
    if (!produced || !arrived || part.name().size() > limits::kPartitionNameBytes) {
      return ArgumentError("its balances are malformed");
    }
    size_t bytes = set == worst_ ? 2 * sizeof(Partition{}.by_rank[0]) : 0;
    if (!partitions_.contains(part.name())) {
      bytes += kMapEntryBytes + sizeof(Partition) + part.name().size();
    }
    if (auto fault = memory_.Grow(bytes)) return fault;
    Partition& total = partitions_[part.name()];
    total.produced = sketch::Plus(total.produced, 1, *produced);
    total.arrived = sketch::Plus(total.arrived, 1, *arrived);
    total.variance += part.variance();
    if (part.other_ratio() != 1) total.other_ratio = part.other_ratio();
    total.untouched = total.untouched && part.untouched();
    if (set == worst_) total.by_rank.emplace_back(group_.ranks[member], *produced);
  }
  return std::nullopt;
}

std::optional<Error> Balances::Explain() const {
  if (!has_all_details_) {
    return Error{ErrorKind::kBalance,
                 std::string("some gradients are not what backward produced. The layout has too "
                             "many partitions to say which.") +
                     kAdvice,
                 group_.ranks};
  }
  std::vector<const std::pair<const std::string, Partition>*> wrong;
  for (const auto& entry : partitions_) {
    const Partition& p = entry.second;
    const double other_variance = p.variance * std::max(p.other_ratio, 1.0);
    const bool holds = p.untouched || IsRounding(p.Gap(), p.variance, negligible_) ||
                       IsRounding(p.Gap(p.other_ratio), other_variance, negligible_);
    if (!holds) wrong.push_back(&entry);
  }
  if (wrong.empty()) return std::nullopt;
  std::ranges::stable_sort(wrong, std::greater(), [](const auto* entry) {
    return std::pair(!entry->second.by_rank.empty(), Size(entry->second.Gap()));
  });

  Error error = Tell(wrong[0]->first, wrong[0]->second);
  for (size_t i = 1; i < wrong.size() && i <= kOthersNamed; ++i) {
    if (i == 1) error.message += " Also wrong:";
    error.message += (i == 1 ? " " : ", ") + Printable(Quote(wrong[i]->first), 100);
  }
  if (wrong.size() > kOthersNamed + 1) {
    error.message += " and " + std::to_string(wrong.size() - kOthersNamed - 1) + " more";
  }
  error.message += (wrong.size() > 1 ? "." : "") + std::string(kAdvice);
  return error;
}

// An element is added to those of its rank's other microbatches, and then to other ranks'.
bool Balances::IsRounding(const SignedSums& gap, double variance, double floor) const {
  const double additions = terms_ + static_cast<double>(group_.ranks.size());
  return std::ranges::all_of(gap, [](double sum) { return std::isfinite(sum); }) &&
         sketch::Norm(gap) <= floor + sketch::RoundingAllowance(additions, variance);
}

Error Balances::Tell(const std::string& name, const Partition& partition) const {
  Error error{ErrorKind::kBalance, "the gradient of partition " + Quote(name) +
                                       " is not what backward produced: " +
                                       Diagnose(partition.arrived, partition.produced)};
  std::vector<std::pair<int, double>> suspects;
  size_t producers = 0;
  for (const auto& [rank, produced] : partition.by_rank) {
    error.ranks.push_back(rank);
    producers += sketch::Norm(produced) == 0 ? 0 : 1;
    if (const auto ratio = Multiple(partition.Gap(), produced)) suspects.emplace_back(rank, *ratio);
  }
  error.ranks = error.ranks.empty() ? group_.ranks : Ascending(error.ranks);
  if (producers < 2 || suspects.size() != 1) return error;
  const auto [rank, ratio] = suspects[0];
  error.ranks = {rank};
  error.message += " The difference is " + FormatDigits(ratio, 2) + " times what " +
                   group_.roster.Name(rank) + " produced.";
  return error;
}

}  // namespace gradcoord::server
