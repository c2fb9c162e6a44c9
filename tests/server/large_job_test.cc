#include <algorithm>

#include "server/cluster.h"

namespace gradcoord::test {
namespace {

constexpr int kRanks = 4096;

// Every error about a large job fits a screen, which Is() checks. With names as long as those in
// real use it also keeps its remedy.
class LargeJobTest : public testing::Test {
 protected:
  explicit LargeJobTest(size_t bytes = 63) : name_bytes(bytes) {}

  std::string Long(const std::string& name) const {
    return name + std::string(name_bytes - name.size(), 'x');
  }

  // Scattered, so that no list of them is short.
  static bool Odd(const Worker& worker) { return worker.rank % 3 == 1; }

  std::vector<int> Ranks(bool odd_only) const {
    std::vector<int> ranks;
    for (const Worker& worker : job) {
      if (!odd_only || Odd(worker)) ranks.push_back(worker.rank);
    }
    return ranks;
  }

  void DeadlockAllRanks() {
    const auto link = [&](int rank) { return Long(std::to_string(rank)); };
    for (int rank = 0; rank < kRanks; ++rank) {
      const auto [low, high] = std::minmax({rank, (rank + 1) % kRanks});
      for (const int member : {low, high}) job[member].Open(link(rank), {low, high});
    }
    for (Worker& worker : job) worker.Call(Barrier(Long("tag")), link(worker.rank));
    cluster.Wait(server::Coordinator::kTick);
  }

  const size_t name_bytes;
  Cluster cluster{{.stall_timeout = seconds(3)}};
  Job& job = cluster.Start(kRanks, Long("job"), Long("host").substr(0, 250));
};

TEST(Heartbeats, ThinOutInAVeryLargeJob) {
  for (const auto& [ranks, ms] : {std::pair(4096, 1000), {6144, 1500}, {65536, 2000}}) {
    v1::WorkerMessage message;
    Cluster cluster;
    *message.mutable_join() = cluster.Identity(0, ranks, "large");
    EXPECT_EQ(cluster.SendOnNewStream(message).at(0).pulse().heartbeat_interval_us(), 1000 * ms);
  }
}

TEST_F(LargeJobTest, LayoutReplicaAndArgumentErrorsFitAScreen) {
  const std::vector<int> odd = Ranks(true);
  for (Worker& worker : job) {
    const std::vector<int64_t> shape = {8, 4096, Odd(worker) ? worker.rank : 11008};
    worker.Declare({{Long("a"), shape, 0, 1, kRanks}, {Long("b"), shape, 0, 1, kRanks}});
  }
  EXPECT_TRUE(AllFailed(job, {ErrorKind::kLayout, odd, {"need different names."}}));

  for (Worker& worker : job) worker.Declare({{Long("a"), {}, 0, 1, Odd(worker) ? 1 : 2}});
  EXPECT_TRUE(AllFailed(job, {ErrorKind::kLayout, odd, {"need different names."}}));

  for (Worker& worker : job) {
    worker.Declare({{Long("a"), {kRanks}, worker.rank - (Odd(worker) ? 1 : 0), kRanks}});
  }
  std::vector<int> doubled;
  for (const int rank : odd) doubled.insert(doubled.end(), {rank - 1, rank});
  EXPECT_TRUE(AllFailed(job, {ErrorKind::kLayout, doubled, {"must be declared once."}}));

  for (Worker& worker : job) worker.Declare({{Long("a"), {}, 0, 1, kRanks}});
  for (Worker& worker : job) worker.Step({{Odd(worker) ? 2.0 + worker.rank : 1}});
  EXPECT_TRUE(AllFailed(job, {ErrorKind::kReplica, odd, {"changes it afterwards."}}));

  for (Worker& worker : job) {
    const std::string reason = std::to_string(worker.rank) + std::string(500, 'r');
    worker.Call(Odd(worker) ? Abort(reason + " is the cause of " + Long("a")) : Barrier());
  }
  EXPECT_TRUE(AllFailed(job, {ErrorKind::kArgument, odd, {"is the cause"}}));
}

TEST_F(LargeJobTest, MismatchAndTheDeathsThatFollowFitAScreen) {
  for (Worker& worker : job) {
    worker.Call(Sum({1}, Long(Odd(worker) ? std::to_string(worker.rank % 5) : "loss")));
  }
  EXPECT_TRUE(AllFailed(job, {ErrorKind::kOrder, Ranks(true), {"depends on the rank."}}));
  for (const int rank : Ranks(true)) job[rank].Kill();
  cluster.Wait(seconds(1), seconds(1));
  EXPECT_TRUE(
      Is(job[0].failures.back(), {ErrorKind::kMembershipChanged, Ranks(true), {"can rejoin."}}));
}

TEST_F(LargeJobTest, EarlyLeaveFitsAScreen) {
  for (Worker& worker : job) worker.Call(Barrier());
  for (const int rank : Ranks(true)) job[rank].Leave();
  for (Worker& worker : job) worker.Call(Barrier(Long("tag")));
  EXPECT_TRUE(Failed(job[0], {ErrorKind::kOrder, Ranks(true), {"own log"}}));
}

TEST_F(LargeJobTest, StallFitsAScreen) {
  for (Worker& worker : job) worker.Call(Barrier());
  for (Worker& worker : job) {
    if (!Odd(worker)) worker.Call(Barrier(Long("tag")));
  }
  cluster.Wait(seconds(3), seconds(3));
  EXPECT_TRUE(Failed(job[0], {ErrorKind::kStall, Ranks(true), {"--stall-timeout."}}));
}

TEST_F(LargeJobTest, DeadlockOfAllRanksFitsAScreen) {
  DeadlockAllRanks();
  EXPECT_TRUE(AllFailed(job, {ErrorKind::kOrder, Ranks(false), {"4096", "in the same order."}}));
}

class LongestNamesTest : public LargeJobTest {
 protected:
  LongestNamesTest() : LargeJobTest(256) {}
};

TEST_F(LongestNamesTest, ErrorTooLongForAScreenIsCutAndKeepsItsRanks) {
  DeadlockAllRanks();
  ASSERT_TRUE(AllFailed(job, {ErrorKind::kOrder, Ranks(false), {"deadlock"}}));
  EXPECT_TRUE(job[0].answer->error->message.ends_with("..."));
}

}  // namespace
}  // namespace gradcoord::test
