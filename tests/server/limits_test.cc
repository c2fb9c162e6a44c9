#include "gradcoord/core/limits.h"

#include <malloc.h>

#include "server/cluster.h"

namespace gradcoord::test {
namespace {

using std::to_string;

std::vector<Shard> Many(size_t count, size_t name_bytes = 0) {
  std::vector<Shard> shards;
  shards.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    shards.push_back({std::string(name_bytes, 'w') + to_string(i)});
  }
  return shards;
}

// A refusal is immediate, with no time passing. Another job must never notice one.
class LimitsTest : public testing::Test {
 protected:
  explicit LimitsTest(const server::Config& config = {}) : cluster(config) {}

  void TearDown() override {
    EXPECT_TRUE(CarriesOn(bystander));
    EXPECT_TRUE(bystander[0].failures.empty());
  }

  Cluster cluster;
  Job& bystander = cluster.Start(2, "bystander");
  Job& job = cluster.Start(2);
};

TEST_F(LimitsTest, MalformedJoinIsRefusedWithTheValue) {
  EXPECT_TRUE(Failed(cluster.Add(2, 2, "new"), {ErrorKind::kJoin, {}, {"rank 2"}}));
  EXPECT_TRUE(Failed(cluster.Add(0, 65537, "new"), {ErrorKind::kJoin, {}, {"65537", "65536"}}));
  EXPECT_TRUE(Failed(cluster.Add(0, 1, ""), {ErrorKind::kJoin, {}, {"empty"}}));
  EXPECT_TRUE(Failed(cluster.Add(0, 1, std::string(257, 'j')), {ErrorKind::kJoin, {}, {"257"}}));
  EXPECT_TRUE(cluster.Add(0, 1, std::string(256, 'j')).ok());
}

TEST_F(LimitsTest, StreamThatDoesNotBeginWithJoinIsDismissed) {
  v1::WorkerMessage message;
  EXPECT_TRUE(Is(cluster.SendOnNewStream(message).at(0).goodbye().error(),
                 {ErrorKind::kArgument, {}, {"empty"}}));
  message.mutable_heartbeat();
  EXPECT_TRUE(Is(cluster.SendOnNewStream(message).at(0).goodbye().error(),
                 {ErrorKind::kArgument, {}, {"Join"}}));
}

TEST_F(LimitsTest, UnknownFieldsOfAJoinTakeNoLastingMemory) {
  const auto in_use = [] { return mallinfo2().uordblks + mallinfo2().hblkhd; };
  v1::WorkerMessage message;
  *message.mutable_join() = cluster.Identity(0, 2, "new");
  std::string fields;
  for (int i = 0; i < 100000; ++i) fields += "\xf8\x01\x01";  // Field 31 is 1.
  ASSERT_TRUE(message.mutable_join()->MergeFromString(fields));
  const size_t before = in_use();
  EXPECT_TRUE(cluster.SendOnNewStream(message).at(0).has_pulse());
  EXPECT_LT(in_use(), before + fields.size());
}

TEST_F(LimitsTest, ValuesAndTagsPassAtTheLimitAndFailTheRoundPastIt) {
  for (Worker& worker : job) worker.Call(Sum(std::vector(4096, 1.0), std::string(256, 't')));
  EXPECT_EQ(job[0].values(), std::vector(4096, 2.0));
  for (Worker& worker : job) worker.Call(Sum(std::vector(4096 + worker.rank, 1.0)));
  EXPECT_TRUE(AllFailed(job, {ErrorKind::kArgument, {1}, {"4097", "4096"}}));
  for (Worker& worker : job) worker.Call(Barrier(std::string(256 + worker.rank, 't')));
  EXPECT_TRUE(AllFailed(job, {ErrorKind::kArgument, {1}, {"257", "256"}}));
  EXPECT_TRUE(CarriesOn(job));
}

TEST_F(LimitsTest, GatherOfTooManyValuesInAllFailsTheRound) {
  Job& wide = cluster.Start(257, "wide");
  std::vector<int> all;
  for (Worker& worker : wide) {
    worker.Call(Gather(std::vector(4096, 1.0)));
    all.push_back(worker.rank);
  }
  EXPECT_TRUE(AllFailed(wide, {ErrorKind::kArgument, all, {"1052672", "1048576"}}));
}

TEST_F(LimitsTest, DeclarationPastALimitFailsTheRound) {
  const auto refused = [&](std::vector<Shard> shards, const std::string& limit) {
    job[0].Declare({});
    job[1].Declare(std::move(shards));
    return AllFailed(job, {ErrorKind::kLayout, {1}, {limit}});
  };
  EXPECT_TRUE(refused(Many(limits::kShardsPerRank + 1), "32768"));
  EXPECT_TRUE(refused(Many(1, 1024), "1024"));
  EXPECT_TRUE(refused({{"w", std::vector<int64_t>(17, 1)}}, "16"));
  EXPECT_TRUE(refused(Many(5000, 1000), "4194304"));
  EXPECT_TRUE(CarriesOn(job));
}

TEST_F(LimitsTest, LayoutWithTooManyReplicaCountsIsRefused) {
  Job& wide = cluster.Start(65, "wide");
  std::vector<int> all;
  for (Worker& worker : wide) {
    std::vector<Shard> shards;
    for (int n = worker.rank + 1; n <= 65; ++n) shards.push_back({to_string(n), {}, 0, 1, n});
    worker.Declare(shards);
    all.push_back(worker.rank);
  }
  EXPECT_TRUE(AllFailed(wide, {ErrorKind::kLayout, all, {"65 different", "64"}}));
}

TEST_F(LimitsTest, LayoutUnusedForLongestMakesRoomAndSaysSoWhenUsed) {
  for (Worker& worker : job) worker.Declare({});
  for (Worker& worker : job) worker.Step({});
  const v1::Contribution step = job[0].last_call.contribution();
  for (int layout = 0; layout < 256; ++layout) {
    for (Worker& worker : job) worker.Declare({});
  }
  for (Worker& worker : job) worker.Call(step);
  EXPECT_TRUE(AllFailed(job, {ErrorKind::kLayout, {0, 1}, {"256", "declare it again"}}));
}

TEST_F(LimitsTest, SumOfSquaresOutOfRangeFailsTheStepInThatRanksName) {
  for (Worker& worker : job) worker.Declare({{"w", {2}, worker.rank, 2}});
  job[0].Step({{1}});
  v1::Contribution step = job[0].last_call.contribution();
  step.mutable_step()->mutable_squares(0)->mutable_sum()->set_first_limb(69);
  job[1].Call(step);
  EXPECT_TRUE(AllFailed(job, {ErrorKind::kArgument, {1}, {"out of range"}}));
}

TEST_F(LimitsTest, GroupPastTheLimitIsRefused) {
  for (int group = 0; group < 16384; ++group) job[0].Open(to_string(group), {0});
  EXPECT_TRUE(job[0].ok());
  job[0].Open("one more", {0});
  EXPECT_TRUE(Failed(job[0], {ErrorKind::kArgument, {0}, {"16384"}}));
}

TEST_F(LimitsTest, KeyOrValuePastTheLimitIsRefused) {
  job[0].SetKey(std::string(256, 'k'), std::string(1 << 20, 'v'));
  EXPECT_TRUE(job[0].ok());
  job[0].SetKey("k", std::string((1 << 20) + 1, 'v'));
  EXPECT_TRUE(Failed(job[0], {ErrorKind::kArgument, {0}, {"1048577"}}));
  job[0].GetKey(std::string(257, 'k'));
  EXPECT_TRUE(Failed(job[0], {ErrorKind::kArgument, {0}, {"257"}}));
}

TEST_F(LimitsTest, ManyRoundsHoldNoMoreThanOne) {
  ASSERT_TRUE(CarriesOn(job));
  const size_t held = cluster.coordinator.bytes_held();
  for (int round = 0; round < 100; ++round) ASSERT_TRUE(CarriesOn(job));
  EXPECT_EQ(cluster.coordinator.bytes_held(), held);
}

class BudgetTest : public LimitsTest {
 protected:
  BudgetTest()
      : LimitsTest({.max_jobs = 3, .max_ranks = 8, .max_job_bytes = 100000, .max_bytes = 170000}) {}

  // Whether the refused work has gone, but for the error itself.
  bool GaveBack() const { return cluster.coordinator.bytes_held() < before + limits::kErrorBytes; }

  const size_t before = cluster.coordinator.bytes_held();
};

TEST_F(BudgetTest, JobPastTheJobOrRankLimitIsRefusedUntilAnotherEnds) {
  EXPECT_TRUE(Failed(cluster.Add(0, 5, "third"), {ErrorKind::kJoin, {0}, {"--max-ranks"}}));
  Worker& third = cluster.Add(0, 1, "third");
  EXPECT_TRUE(Failed(cluster.Add(0, 1, "fourth"), {ErrorKind::kJoin, {0}, {"--max-jobs"}}));
  third.Leave();
  EXPECT_TRUE(CarriesOn(cluster.Start(4, "fourth")));
}

TEST_F(BudgetTest, StreamsThatNeverJoinAreBoundedAndTimeOut) {
  for (server::StreamId id = 1000; id < 1009; ++id) cluster.coordinator.OnOpen(id, cluster.now());
  const auto& sends = cluster.coordinator.output().sends;
  ASSERT_EQ(sends.size(), 1);
  EXPECT_TRUE(Is(sends[0].message->goodbye().error(), {ErrorKind::kUnavailable, {}, {"too many"}}));
  cluster.Wait(seconds(10));
  EXPECT_TRUE(cluster.Add(0, 1, "third").ok());
}

TEST_F(BudgetTest, RoundOverTheJobsBytesFailsAndGivesThemBack) {
  for (Worker& worker : job) worker.Call(Sum(std::vector(4096, 1.0)));
  EXPECT_TRUE(AllFailed(job, {ErrorKind::kArgument, {0, 1}, {"100000", "--max-job-bytes"}}));
  EXPECT_TRUE(GaveBack());
  job[0].Declare({});
  job[1].Declare(Many(1000));
  EXPECT_TRUE(AllFailed(job, {ErrorKind::kArgument, {1}, {"--max-job-bytes"}}));
  EXPECT_TRUE(GaveBack());
  EXPECT_TRUE(CarriesOn(job));
}

TEST_F(BudgetTest, KeysAndGroupsOverTheJobsBytesAreRefusedUntilTheNextEpoch) {
  job[0].SetKey("a", std::string(88000, 'v'));
  ASSERT_TRUE(job[0].ok());
  job[0].SetKey("b", std::string(88000, 'v'));
  EXPECT_TRUE(Failed(job[0], {ErrorKind::kArgument, {0}, {"\"b\"", "--max-job-bytes"}}));
  job[0].Open("g", {0});
  EXPECT_TRUE(Failed(job[0], {ErrorKind::kArgument, {0}, {"\"g\"", "--max-job-bytes"}}));
  for (Worker& worker : job) worker.Join();
  EXPECT_EQ(cluster.coordinator.bytes_held(), before);
}

TEST_F(BudgetTest, JobsTogetherCannotPassTheCoordinatorsBytes) {
  job[0].SetKey("a", std::string(80000, 'v'));
  Worker& third = cluster.Add(0, 1, "third");
  third.SetKey("a", std::string(80000, 'v'));
  EXPECT_TRUE(Failed(third, {ErrorKind::kArgument, {0}, {"170000", "--max-bytes"}}));
}

TEST_F(BudgetTest, AbortsKeptForASlowRankStayWithinTheJobsBytes) {
  for (const char* group : {"a", "b", "c", "d"}) {
    for (Worker& worker : job) worker.Open(group, {0, 1});
  }
  for (int round = 0; round < 4 * 60 && !job[0].waiting(); ++round) {
    job[0].Call(Abort(std::string(600, 'x')), std::string(1, static_cast<char>('a' + round % 4)));
    cluster.Wait(seconds(2), seconds(1));
  }
  EXPECT_TRUE(job[0].waiting());
  EXPECT_LT(cluster.coordinator.bytes_held(), before + 100000);
}

TEST_F(BudgetTest, WhatOtherJobsStoreLeavesRoomForARunningJobsRounds) {
  Worker& third = cluster.Add(0, 1, "third");
  for (Worker* hoarder : {&job[0], &third}) {
    for (int key = 0; hoarder->ok(); ++key) hoarder->SetKey(to_string(key), "v");
  }
  EXPECT_TRUE(Failed(third, {ErrorKind::kArgument, {0}, {"--max-bytes"}}));
  for (Worker& worker : bystander) worker.Call(Sum(std::vector(8, 1.0)));
  EXPECT_TRUE(AllOk(bystander));
}

TEST_F(BudgetTest, DeclaringAgainAndAgainDropsOldLayoutsAndNeverRunsOut) {
  std::vector<Shard> shards = Many(40);
  for (Shard& shard : shards) shard.replicas = 2;
  for (int i = 0; i < 100; ++i) {
    for (Worker& worker : job) worker.Declare(shards);
    ASSERT_TRUE(AllOk(job)) << i;
  }
}

TEST_F(LimitsTest, RanksThatWaitForOneKeyShareOneCopyOfItsValue) {
  Job& wide = cluster.Start(3, "wide");
  for (const int rank : {0, 1}) {
    wide[rank].GetKey("k");
    wide[rank].frozen = true;
  }
  wide[2].SetKey("k", "v");
  ASSERT_EQ(wide[0].inbox().size(), 1);
  EXPECT_EQ(wide[0].inbox(), wide[1].inbox());
}

TEST_F(LimitsTest, GroupThatIsStillOpeningTakesNoOtherCall) {
  Job& wide = cluster.Start(3, "wide");
  wide[0].Open("g", {0, 1});
  wide[1].Call(Gather({1}), "g");
  EXPECT_TRUE(Failed(wide[1], {ErrorKind::kOrder, {1}, {"has not opened"}}));
  EXPECT_TRUE(wide[0].waiting());
}

TEST(StatusLimit, JobThatTheCallerMayNotSeeTakesNoneOfTheRoom) {
  Cluster cluster;
  cluster.Start(2, "small");
  for (int rank = 1; rank < limits::kWorldSize; ++rank) {
    v1::WorkerMessage message;
    *message.mutable_join() = cluster.Identity(rank, limits::kWorldSize, "large");
    message.mutable_join()->set_host(std::string(limits::kNameBytes, 'h'));
    cluster.SendOnNewStream(message);
  }
  const v1::StatusReply all = cluster.coordinator.Status({}, cluster.now());
  ASSERT_EQ(all.jobs_size(), 2);
  EXPECT_TRUE(all.jobs(1).truncated());

  const v1::StatusReply own = cluster.coordinator.Status(
      {}, cluster.now(), [](std::string_view job) { return job == "small"; });
  ASSERT_EQ(own.jobs_size(), 1);
  EXPECT_FALSE(own.jobs(0).truncated());
  EXPECT_EQ(own.jobs(0).members_size(), 2);
}

class RecordLimit : public testing::Test {
 protected:
  static constexpr size_t kBytes = 2000;

  // On a host of its own, and with the longest pid.
  Worker& AddToPool() {
    v1::Join identity = cluster.Identity(0, 0);
    identity.set_min_workers(1);
    identity.set_max_workers(100);
    identity.set_host(std::string(100, 'h') + to_string(100 + added++));
    identity.set_pid(-1);
    return cluster.Add(identity);
  }

  const Expected too_large = {ErrorKind::kJoin, {}, {"too large", "the limit is 2000"}};
  Cluster cluster{{}, /*stored=*/true, kBytes};
  int added = 0;
};

TEST_F(RecordLimit, JobThatCanNeverFitIsRefusedFromItsFirstRank) {
  EXPECT_TRUE(Failed(cluster.Add(7, 100), {ErrorKind::kJoin, {7}, too_large.facts}));
  EXPECT_EQ(cluster.writes, 0);
  EXPECT_EQ(cluster.Status().name(), "");
  EXPECT_TRUE(CarriesOn(cluster.Start(40)));
}

TEST_F(RecordLimit, PoolGrowsUntilItsRecordIsFullAndRefusesOnlyTheRest) {
  std::vector<Worker*> members = {&AddToPool()};
  while (members.back()->waiting()) members.push_back(&AddToPool());
  EXPECT_TRUE(Failed(*members.back(), too_large));
  members.pop_back();
  cluster.Wait(seconds(1));
  for (const Worker* member : members) ASSERT_TRUE(member->ok());
  EXPECT_GT(cluster.store.at("run1").ByteSizeLong(), kBytes * 4 / 5);

  // The next leader counts the same, and a worker that goes leaves its room.
  cluster.Restart();
  cluster.Wait(seconds(1));
  EXPECT_TRUE(Failed(AddToPool(), too_large));
  for (size_t i = 1; i < members.size(); ++i) members[i]->Kill();
  cluster.Wait(seconds(1));
  EXPECT_LE(cluster.store.at("run1").ByteSizeLong() + std::string("run1").size(), kBytes);
  EXPECT_TRUE(AddToPool().waiting());
}

}  // namespace
}  // namespace gradcoord::test
