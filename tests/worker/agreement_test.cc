#include "gradcoord/worker/agreement.h"

#include <algorithm>
#include <random>

#include "cluster.h"

namespace gradcoord::test {
namespace {

using Ranks = std::vector<int>;

TEST(Agreement, TheLowestRanksProblemIsEverybodysRefusal) {
  Cluster().Run(3, [](Job& job) {
    EXPECT_TRUE(IsOk(RefuseTogether(job, "none", "")));
    const std::string own = job.rank() == 0 ? "" : "problem " + std::to_string(job.rank());
    EXPECT_EQ(RefuseTogether(job, "two", own), absl::InvalidArgumentError("problem 1"));
  });
}

TEST(Agreement, ARankThatDiffersFromRankZeroIsAtFault) {
  Cluster().Run(3, [](Job& job) {
    const absl::Status status = MatchRankZero(job, job.rank() == 2 ? "9 steps" : "5 steps");
    EXPECT_TRUE(Fails(status, ErrorKind::kArgument, {"has 9 steps, but rank 0 has 5 steps"}));
    EXPECT_EQ(Blamed(status), Ranks{2});
  });
}

TEST(Agreement, TheFirstDifferenceIsByIndexAndThenByRank) {
  Cluster().Run(3, [](Job& job) {
    const std::vector<double> own = {7, job.rank() == 2 ? 1.0 : 0.0, 1.0 * job.rank()};
    EXPECT_EQ(Must(FirstDifference(job, own, "")), std::pair(1, 2));
    EXPECT_EQ(Must(FirstDifference(job, std::span(own).first(1), "")), std::nullopt);
  });
}

TEST(AgreeNeeds, NeedsSpreadBetweenRanksAlsoWhenListsAreCutShort) {
  constexpr int kCount = 40;
  Cluster().Run(2, [](Job& job) {
    for (int seed = 0; seed < 40; ++seed) {
      std::mt19937 draw(seed / 2);
      // For each rank, each record's inputs and then the loss's.
      std::vector graphs(2, std::vector<RecordSet>(kCount + 1));
      for (auto& graph : graphs) {
        for (int i = 1; i <= kCount; ++i) {
          for (int n = std::array{0, 0, 1, 4}[draw() % 4]; n > 0; --n) graph[i].set(draw() % i);
        }
      }
      RecordSet reached = graphs[0][kCount] | graphs[1][kCount];
      std::vector<bool> wanted(kCount);
      for (int i = kCount - 1; i >= 0; --i) {
        wanted[i] = reached[i];
        if (wanted[i]) reached |= graphs[0][i] | graphs[1][i];
      }
      const std::vector<RecordSet>& own = graphs[job.rank()];
      EXPECT_EQ(Must(AgreeNeeds(job, std::vector(kCount, ScopeRecord{"gather", "data"}),
                                {own.begin(), own.end() - 1}, own.back(), "",
                                seed % 2 == 0 ? kCount : 1 << 19)),
                wanted);
    }
  });
}

// Each of the second half reads most of the first, and none of that is needed.
TEST(AgreeNeeds, TheDensestScopeFitsAMessage) {
  std::vector<RecordSet> inputs(4096);
  for (int i = 2048; i < 4096; ++i) inputs[i] = (~RecordSet() >> 2048).reset(i % 256);
  Cluster().Run(1, [&](Job& job) {
    const std::vector records(4096, ScopeRecord{"gather", std::string(100, 'r')});
    EXPECT_EQ(Must(AgreeNeeds(job, records, inputs, {}, "")), std::vector<bool>(4096));
  });
}

TEST(Lockstep, KnownLengthsAreComparedOnceAndMayNotBeCutShort) {
  Cluster().Run(3, [](Job& job) {
    const absl::Status odd = Lockstep(job, {0, 1, 2}, job.rank() == 0 ? 2 : 4).Enter(false);
    EXPECT_TRUE(Fails(odd, ErrorKind::kArgument, {"microbatches is 2 here, but 4 on rank 1"}));
    EXPECT_EQ(Blamed(odd), Ranks{0});

    Lockstep even(job, {0, 1, 2}, 3);
    EXPECT_TRUE(IsOk(even.Enter(false)));
    if (job.rank() == 0) {
      EXPECT_TRUE(IsOk(even.Enter(false)));  // No round, or it would meet the others' Leave.
    }
    EXPECT_TRUE(Fails(even.Leave(), ErrorKind::kArgument, {"left before its last microbatch"}));
  });
}

TEST(Lockstep, AnUnknownLengthIsComparedAtEachMicrobatch) {
  Cluster().Run(3, [](Job& job) {
    Lockstep window(job, {0, 1, 2}, job.rank() == 0 ? std::nullopt : std::optional(5));
    EXPECT_TRUE(IsOk(window.Enter(false)));
    const absl::Status status = job.rank() == 2 ? window.Leave() : window.Enter(false);
    EXPECT_TRUE(Fails(status, ErrorKind::kArgument, {"is 1 here, but more than 2 on rank 0"}));
    EXPECT_EQ(Blamed(status), Ranks{2});
  });
}

TEST(Survival, AllButTheRankAtFaultGoOnUnlessItWasToldToLeave) {
  Cluster().Run(3, [](Job& job) {
    for (const bool told : {false, true}) {
      const Survival::Verdict verdict =
          Survival().Judge(job, {ErrorKind::kArgument, "", {0}}, {0}, false,
                           [&] { return told && job.rank() == 0; });
      EXPECT_EQ(verdict.goes_on, told || job.rank() != 0);
      EXPECT_EQ(verdict.someone_leaves, told);
      EXPECT_EQ(verdict.reports, job.rank() == 1 || (told && job.rank() == 0));
    }
    const auto outlives = [&](ErrorKind kind) {
      return Survival().Judge(job, {kind}, {}, false, [] { return false; }).goes_on;
    };
    EXPECT_TRUE(outlives(ErrorKind::kStall));
    EXPECT_FALSE(outlives(ErrorKind::kLayout));
  });
}

TEST(Survival, APeersDeathClearsTheRankThatReportedItsSymptom) {
  Cluster().Run(2, [](Job& job) {
    if (job.rank() == 1) return job.CloseAfter("ran out of memory");
    const Survival::Verdict verdict =
        Survival().Judge(job, {ErrorKind::kArgument, "", {0}}, {0}, false, [] { return false; });
    EXPECT_TRUE(verdict.goes_on);
    EXPECT_EQ(verdict.cause.value_or(Error()).ranks, Ranks{1});
  });
}

TEST(Survival, AHolderBesideANewcomerGetsTheBenefitOfThreeDoubts) {
  Cluster().Run(2, [](Job& job) {
    ASSERT_TRUE(IsOk(job.Rejoin(job.rank() == 0 ? std::optional<uint64_t>(5) : std::nullopt)));
    ASSERT_EQ(job.holders(), Ranks{0});
    Survival survival;
    const auto goes_on = [&] {
      const Error error = {ErrorKind::kArgument, "", {0}};
      return survival.Judge(job, error, {0}, job.rank() == 0, [] { return false; }).goes_on;
    };
    for (int doubt = 0; doubt < 3; ++doubt) EXPECT_TRUE(goes_on());
    EXPECT_EQ(goes_on(), job.rank() == 1);
    survival.NoteRestored();
    EXPECT_TRUE(goes_on());
  });
}

}  // namespace
}  // namespace gradcoord::test
