#include "progress/pace.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace gradcoord::server {
namespace {

// A step is clearly slow if its excess is above all three: so much of what was expected, so much of
// the slowest rank's time, and a time that a scheduler does not lose by chance.
constexpr float kShareOfExpected = 0.10F;
constexpr float kShareOfSlowest = 0.03F;
constexpr float kLeastExcess = 1000;

constexpr int kNamedScore = 28;
constexpr int kHighestScore = 40;

// In standard deviations. Chance passes the first less than once in a million tries.
constexpr float kNamedEvidence = 5.5F;
constexpr float kKeptEvidence = 3;
constexpr float kHighestEvidence = 6.5F;
constexpr float kFading = 1 - 1.0F / 512;

constexpr uint64_t kWarmUpSteps = 3;
constexpr size_t kFirstSteps = 9;
// Stages are seldom equal. One that takes this many times the others is slow from the start.
constexpr float kUnevenRatio = 3;

constexpr float kRecentSteps = 8;
constexpr uint64_t kLongestPhase = uint64_t{1} << 40;

// Of two, the lower. It reorders them.
float Median(std::vector<float>& values) {
  const auto middle = values.begin() + (std::ssize(values) - 1) / 2;
  std::ranges::nth_element(values, middle);
  return *middle;
}

}  // namespace

void Pace::Add(int rank, const v1::Work& work) {
  ranks_.resize(size_);
  Rank& own = ranks_[rank];
  if (std::exchange(own.role, work.role()) != work.role()) is_sorted_ = false;
  own.total = 0;
  for (int phase = 0; phase < v1::Phase_ARRAYSIZE; ++phase) {
    const bool counts = phase < work.phase_us_size() && phase != v1::PHASE_ENGINE;
    own.last[phase] =
        counts ? static_cast<float>(std::min(work.phase_us(phase), kLongestPhase)) : 0;
    own.total += own.last[phase];
  }
}

Pace::Verdict Pace::EndStep() {
  ++steps_;
  Expect();
  const float longest = std::ranges::max_element(ranks_, {}, &Rank::total)->total;
  // The first steps, which set things up, are forgotten at once.
  const float weight = steps_ <= kWarmUpSteps ? 1 : 1 / kRecentSteps;
  Verdict verdict;
  float most = 0;
  for (int index = 0; index < size_; ++index) {
    Rank& rank = ranks_[index];
    for (size_t i = 0; i < rank.mean.size(); ++i)
      rank.mean[i] += weight * (rank.last[i] - rank.mean[i]);
    rank.mean_expected += weight * (rank.expected - rank.mean_expected);
    const float excess = rank.total - rank.expected;
    const bool is_slow = excess > std::max({kShareOfExpected * rank.expected,
                                            kShareOfSlowest * longest, kLeastExcess});
    if (excess > most) {
      most = excess;
      verdict.slowest = is_slow ? std::optional(index) : std::nullopt;
    }
    rank.score = std::clamp(rank.score + (is_slow ? 1 : -2), 0, kHighestScore);
    const float evidence = Evidence(rank, is_slow);
    rank.lost = rank.score == 0 && evidence == 0 ? 0 : std::max(rank.lost + excess, 0.0);
    const bool is_named = rank.score >= (rank.is_named ? 1 : kNamedScore) ||
                          evidence >= (rank.is_named ? kKeptEvidence : kNamedEvidence);
    verdict.is_news |= is_named && !rank.is_named;
    named_ += static_cast<int>(is_named) - static_cast<int>(std::exchange(rank.is_named, is_named));
  }
  verdict.lost = Time(static_cast<int64_t>(most));
  return verdict;
}

// The sum over the root of its squares, to which no single step can add more than 1.
float Pace::Evidence(Rank& rank, bool is_slow) {
  rank.good_steps = is_slow ? 0 : std::min(rank.good_steps + 1, kHighestScore / 2);
  const float more = rank.surplus - std::max(kShareOfExpected * rank.mean_expected, kLeastExcess);
  rank.squares = kFading * kFading * rank.squares + more * more;
  rank.sum = std::min(kFading * rank.sum + more, kHighestEvidence * std::sqrt(rank.squares));
  if (rank.sum <= 0 || rank.good_steps == kHighestScore / 2) rank.sum = rank.squares = 0;
  return rank.sum == 0 ? 0 : rank.sum / std::sqrt(rank.squares);
}

std::optional<v1::Straggler> Pace::Worst() const {
  if (named_ == 0) return std::nullopt;
  const auto worst = std::ranges::max_element(
      ranks_, {}, [](const Rank& rank) { return rank.is_named ? rank.lost : -1; });
  const auto peers = std::ranges::count(ranks_, worst->role, &Rank::role) - 1;
  Phases excess = worst->mean;
  for (const Rank& other : ranks_) {
    if (&other == &*worst || (peers > 0 && other.role != worst->role)) continue;
    const auto others = static_cast<float>(peers > 0 ? peers : size_ - 1);
    for (size_t i = 0; i < excess.size(); ++i) excess[i] -= other.mean[i] / others;
  }
  v1::Straggler straggler;
  straggler.set_rank(static_cast<int>(worst - ranks_.begin()));
  straggler.set_work_us(static_cast<int64_t>(std::reduce(worst->mean.begin(), worst->mean.end())));
  straggler.set_expected_us(static_cast<int64_t>(worst->mean_expected));
  straggler.set_phase(static_cast<v1::Phase>(std::ranges::max_element(excess) - excess.begin()));
  straggler.set_lost_us(static_cast<int64_t>(std::min(worst->lost, 0x1p62)));
  straggler.set_others(named_ - 1);
  return straggler;
}

void Pace::Tell(int rank, v1::MemberStatus& status) const {
  if (steps_ == 0) return;
  for (const float time : ranks_[rank].mean) status.add_work_us(static_cast<int64_t>(time));
}

void Pace::Expect() {
  if (!std::exchange(is_sorted_, true)) {
    by_role_.resize(size_);
    std::iota(by_role_.begin(), by_role_.end(), 0);
    std::ranges::sort(by_role_, {}, [this](int rank) { return ranks_[rank].role; });
  }
  double sum = 0;
  for (const Rank& rank : ranks_) sum += rank.total;
  for (auto first = by_role_.begin(), last = first; first != by_role_.end(); first = last) {
    Rank& head = ranks_[*first];
    totals_.clear();
    for (; last != by_role_.end() && ranks_[*last].role == head.role; ++last) {
      totals_.push_back(ranks_[*last].total);
    }
    const float expected =
        totals_.size() > 1 || size_ == 1
            ? Median(totals_)
            : ExpectAlone(head, static_cast<float>((sum - head.total) / (size_ - 1)));
    const double of_role = std::reduce(totals_.begin(), totals_.end(), 0.0);
    const auto others = static_cast<double>(totals_.size() - 1);
    for (auto each = first; each != last; ++each) {
      Rank& rank = ranks_[*each];
      rank.expected = expected;
      const bool counts = others > 0 && steps_ > kWarmUpSteps;
      rank.surplus = counts ? rank.total - static_cast<float>((of_role - rank.total) / others) : 0;
    }
  }
}

// It is slow only if it takes longer than it did, and by more than the others do.
float Pace::ExpectAlone(Rank& rank, float others) const {
  if (steps_ > kWarmUpSteps && rank.first_totals.size() < kFirstSteps) {
    rank.first_totals.push_back(rank.total);
    rank.first_ratios.push_back(rank.total / std::max(others, 1.0F));
  }
  if (rank.first_totals.size() < kFirstSteps) return rank.total;
  const float ratio = Median(rank.first_ratios);
  return ratio > kUnevenRatio ? others : std::max(Median(rank.first_totals), ratio * others);
}

}  // namespace gradcoord::server
