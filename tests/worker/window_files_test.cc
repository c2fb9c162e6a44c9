// The set of files that ranks save one by one. Each job here is a run that ends in a crash.

#include <algorithm>
#include <array>
#include <fstream>

#include "worker/tensors.h"

namespace gradcoord::test {
namespace {

class WindowSet : public testing::Test {
 protected:
  static constexpr int kRanks = 2;
  static constexpr int kSteps = 4;

  std::filesystem::path PathOf(int rank) const { return folder_ / std::to_string(rank); }

  static Accumulator Make(Job& job) {
    const Layout layout = Must(job.Declare({{"w", {kRanks}, job.rank(), kRanks}}));
    return Must(Accumulator::Create(layout, Unclipped(kSteps)));
  }

  // Saves after each microbatch. Each rank stops after its number of `saves`.
  void Train(bool restore, std::array<int, kRanks> saves) {
    cluster_.Run(kRanks, [&](Job& job) {
      Accumulator accumulator = Make(job);
      if (restore) DieUnlessOk(accumulator.Restore(PathOf(job.rank())));
      for (int i = 0; i < std::ranges::max(saves); ++i) {
        Must(Feed(accumulator, {1}));
        if (i < saves.at(job.rank())) DieUnlessOk(accumulator.Save(PathOf(job.rank())));
      }
    });
  }

  // The number of microbatches since the very start, which all ranks must agree on.
  int64_t Restored() {
    std::array<int64_t, kRanks> counts{};
    cluster_.Run(kRanks, [&](Job& job) {
      Accumulator accumulator = Make(job);
      EXPECT_TRUE(IsOk(accumulator.Restore(PathOf(job.rank()))));
      counts.at(job.rank()) = accumulator.stats().microbatches;
    });
    EXPECT_EQ(counts[0], counts[1]);
    return counts[0];
  }

  const TemporaryFolder folder_;
  Cluster cluster_;
};

TEST_F(WindowSet, CrashBetweenTwoRanksSavesLeavesTheSaveBefore) {
  for (int whole = 1; whole <= kSteps + 2; ++whole) {
    Train(false, {whole + whole % 2, whole + 1 - whole % 2});
    EXPECT_EQ(Restored(), whole);
  }
  EXPECT_LE(std::distance(std::filesystem::directory_iterator(folder_.path()), {}), 3 * kRanks);
}

TEST_F(WindowSet, RankThatIsSeveralSavesAheadKeepsOneThatAllHave) {
  Train(false, {3, 1});
  EXPECT_EQ(Restored(), 1);
  Train(false, {7, 4});
  EXPECT_EQ(Restored(), 3);  // The last before the window's round.
}

TEST_F(WindowSet, SecondCrashNeitherLosesTheSetNorMixesTwoRuns) {
  Train(false, {3, 2});
  Train(true, {1, 0});
  EXPECT_EQ(Restored(), 2);
  Train(true, {0, 1});  // Now each has a third save, but from another run.
  EXPECT_EQ(Restored(), 2);
  Train(true, {1, 1});
  EXPECT_EQ(Restored(), 3);
}

TEST_F(WindowSet, DamagedFileIsReportedAndNotPassedOver) {
  Train(false, {2, 2});
  std::ofstream(PathOf(1), std::ios::app) << "more";
  cluster_.Run(kRanks, [&](Job& job) {
    const absl::Status status = Make(job).Restore(PathOf(job.rank()));
    EXPECT_TRUE(Fails(status, ErrorKind::kArgument, {"corrupt"}));
    EXPECT_EQ(Blamed(status), std::vector{1});
  });
}

}  // namespace
}  // namespace gradcoord::test
