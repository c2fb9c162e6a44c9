// Loss terms, their completion over a group, and the scope agreement.

#include <cmath>
#include <latch>

#include "worker/cluster.h"

namespace gradcoord::test {
namespace {

using Doubles = std::vector<double>;
using Flags = std::vector<bool>;

struct Terms {
  LossTerms View() {
    return {ViewOf(values), ViewOf(normalizers), MaskView{valid.data(), std::ssize(valid)}};
  }

  std::vector<float> values;
  Doubles normalizers;
  std::vector<uint8_t> valid;
};

TEST(ReduceTerms, IsExactAndSkipsInvalidPositionsThatHoldNan) {
  Terms terms{{1e30F, 1, NAN, -1e30F}, {0.25, 0.5, NAN, 0}, {1, 255, 0, 1}};
  const LossTotals totals = Must(ReduceTerms(terms.View()));
  EXPECT_EQ(totals.sum.ToDouble(), 1);
  EXPECT_EQ(totals.weight.ToDouble(), 0.75);
  EXPECT_EQ(static_cast<int64_t>(totals.count), 3);
}

TEST(ReduceTerms, WithValuesAloneEachPositionWeighsOne) {
  Doubles values = {1, INFINITY};
  const LossTotals totals = Must(ReduceTerms({ViewOf(values)}));
  EXPECT_EQ(totals.sum.ToDouble(), INFINITY);
  EXPECT_EQ(totals.weight.ToDouble(), 2);
}

TEST(ReduceTerms, RefusesArraysThatDifferAndBadNormalizers) {
  const auto refused = [](Terms terms, const std::string& fact) {
    return Fails(ReduceTerms(terms.View()).status(), ErrorKind::kArgument, {fact});
  };
  EXPECT_TRUE(refused({{1, 2}, {1}, {1, 1}}, "`normalizers` has 1 element; expected 2"));
  EXPECT_TRUE(refused({{1, 2}, {1, 1}, {1}}, "`valid` has 1 element; expected 2"));
  EXPECT_TRUE(refused({{1, 2}, {2, -1}, {1, 1}}, "negative"));
  EXPECT_TRUE(refused({{1}, {INFINITY}, {1}}, "not finite"));
  uint16_t half = 0;
  EXPECT_TRUE(Fails(ReduceTerms({{&half, 1, DType::kFloat16}}).status(), ErrorKind::kArgument,
                    {"float16"}));
}

TEST(CompleteLoss, SumsOfFourAndSixOverOneAndThreeTokensGiveTwoAndAHalf) {
  Cluster().Run(4, [](Job& job) {
    if (job.rank() == 1) return;
    Group data = Must(job.OpenGroup("data", {0, 2, 3}));
    Terms terms =
        std::vector<Terms>{{{4}, {1}, {1}}, {{1, 2, 3}, {1, 1, 1}, {1, 1, 1}}, {}}[data.rank()];
    const CompletedLoss loss = Must(data.CompleteLoss(terms.View()));
    EXPECT_EQ(loss.global_mean, 2.5);
    EXPECT_EQ(loss.global_sum, 10);
    EXPECT_EQ(loss.global_weight, 4);
    EXPECT_EQ(loss.global_count, 4);
    EXPECT_EQ(loss.local_weight, (Doubles{1, 3, 0}[data.rank()]));
    EXPECT_EQ(loss.mean(), (Doubles{1, 1.5, 0}[data.rank()]));
    EXPECT_EQ(loss.mean_derivative(), 0.25);
    EXPECT_EQ(loss.normalized(8), loss.mean() / 2);
  });
}

TEST(CompleteLoss, AFractionalWeightIsUsedAsItIsAndZeroGivesZero) {
  Cluster().Run(2, [](Job& job) {
    Terms fractional{{0.25}, {0.125}, {1}};
    EXPECT_EQ(Must(job.CompleteLoss(fractional.View())).global_mean, 2);
    Terms weightless{{job.rank() == 0 ? 3 : NAN}, {0}, {1}};
    const CompletedLoss loss = Must(job.CompleteLoss(weightless.View()));
    EXPECT_EQ(Doubles({loss.global_mean, loss.mean(), loss.mean_derivative()}), Doubles(3));
    EXPECT_EQ(loss.global_count, 2);
  });
}

TEST(CompleteLoss, CountsAbove2To53AndSumsThatCancelStayExact) {
  Cluster().Run(2, [](Job& job) {
    LossTotals totals;
    totals.Add(job.rank() == 0 ? 1e300 : -1e300, 1, (int64_t{1} << 53) + job.rank());
    totals.Add(1, 0, 0);
    const CompletedLoss loss = Must(job.CompleteTotals(totals));
    EXPECT_EQ(loss.global_count, (int64_t{1} << 54) + 1);
    EXPECT_EQ(loss.global_sum, 2);
  });
}

TEST(CompleteLoss, OneRanksBadTermsFailEveryRank) {
  Cluster().Run(2, [](Job& job) {
    Terms terms{{1}, {job.rank() == 0 ? -1.0 : 1.0}, {1}};
    const absl::Status status = job.CompleteLoss(terms.View()).status();
    EXPECT_TRUE(Fails(status, ErrorKind::kArgument, {"negative"}));
    EXPECT_EQ(Blamed(status), std::vector{0});
  });
}

TEST(AgreeScope, GivesTheUnionAndLeavesOutWhatNoRankNeeds) {
  Cluster().Run(3, [](Job& job) {
    const std::vector<ScopeRecord> records = {{"gather", "data", job.rank() == 0},
                                              {"gather", "data", false},
                                              {"all_to_all", "experts", job.rank() == 1}};
    EXPECT_EQ(Must(job.AgreeScope(records)), (Flags{true, false, true}));
    EXPECT_EQ(Must(job.AgreeScope({})), Flags{});
  });
}

TEST(AgreeScope, FollowsANeedFromRankToRankUntilNothingIsAdded) {
  Cluster().Run(3, [](Job& job) {
    // Rank 0 needs 4, whose input on rank 1 comes from 2, whose input on rank 2 comes from 0.
    std::vector<ScopeRecord> records(5, {"all_to_all"});
    records[3].inputs = {1};
    if (job.rank() == 0) records[4].needed = true;
    if (job.rank() == 1) records[4].inputs = {2};
    if (job.rank() == 2) records[2].inputs = {0};
    EXPECT_EQ(Must(job.AgreeScope(records)), (Flags{true, false, true, false, true}));
  });
}

TEST(AgreeScope, NamesTheFirstRecordOnWhichRanksDiffer) {
  Cluster().Run(4, [](Job& job) {
    std::vector<ScopeRecord> records(4, {"gather", "data"});
    if (job.rank() == 0) records[3].kind = "all_to_all";
    if (job.rank() == 2) records[1].group = "experts";
    const absl::Status status = job.AgreeScope(records).status();
    EXPECT_TRUE(Fails(status, ErrorKind::kOrder, {"record 1", "\"experts\"", "\"data\""}));
    EXPECT_EQ(Blamed(status), std::vector{2});
    EXPECT_EQ(job.Barrier(), status);

    ASSERT_TRUE(IsOk(job.Rejoin()));
    records.assign(job.rank() == 3 ? 2 : 3, {"gather"});
    const absl::Status shorter = job.AgreeScope(records).status();
    EXPECT_TRUE(Fails(shorter, ErrorKind::kOrder, {"record 2", "nothing more"}));
    EXPECT_EQ(Blamed(shorter), std::vector{3});
  });
}

TEST(AgreeScope, RanksThatDifferAreToldThoughAnotherNeverComes) {
  std::latch told(2);
  Cluster().Run(3, [&](Job& job) {
    if (job.rank() == 2) return told.wait();
    const std::vector<ScopeRecord> records = {{job.rank() == 0 ? "gather" : "all_to_all"}};
    const absl::Status status = job.AgreeScope(records).status();
    EXPECT_TRUE(Fails(status, ErrorKind::kOrder, {"record 0"}));
    EXPECT_EQ(Blamed(status), (std::vector{0, 1}));
    told.count_down();
  });
}

TEST(AgreeScope, AnInputThatIsNotEarlierOrTooManyRecordsFailEveryRank) {
  Cluster().Run(2, [](Job& job) {
    std::vector<ScopeRecord> records(2, {"gather"});
    records[1].inputs = {job.rank()};
    EXPECT_TRUE(
        Fails(job.AgreeScope(records).status(), ErrorKind::kArgument, {"rank 1", "input 1"}));
    records.assign(4096 + job.rank(), {"gather"});
    EXPECT_TRUE(Fails(job.AgreeScope(records).status(), ErrorKind::kArgument, {"rank 1", "4096"}));
  });
}

}  // namespace
}  // namespace gradcoord::test
