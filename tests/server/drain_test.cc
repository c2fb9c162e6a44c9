// Taking workers out of an elastic job. The simulator has drains among failures.

#include <gtest/gtest.h>

#include "server/cluster.h"

namespace gradcoord::test {
namespace {

class DrainTest : public testing::Test {
 protected:
  DrainTest() {
    for (int host = 0; host < 3; ++host) pool_.push_back(&Add(host));
  }

  Worker& Add(int host) {
    v1::Join identity = cluster_.Identity(host, 0);
    identity.set_rank(0);
    identity.set_min_workers(1);
    identity.set_max_workers(3);
    return cluster_.Add(identity, std::chrono::hours(1));
  }

  v1::DrainReply Drain(int rank, const std::string& host = "", bool undo = false, int id = 0) {
    v1::DrainRequest request;
    request.set_job("run1");
    host.empty() ? request.set_rank(rank) : request.set_host(host);
    request.set_undo(undo);
    request.set_id(id);
    v1::DrainReply reply = cluster_.coordinator.Drain(request, cluster_.now());
    cluster_.Wait(milliseconds(50));
    return reply;
  }

  // The members, which are the first `size` of the pool, finish a step. Returns the next size.
  int Turn(int size) {
    for (int i = 0; i < size; ++i) pool_[i]->Call(Barrier());
    for (int i = 0; i < size; ++i) {
      if (pool_[i]->session.ending()) pool_[i]->Join(1);
    }
    return cluster_.Status().world_size();
  }

  Cluster cluster_{{}, /*stored=*/true};
  std::vector<Worker*> pool_;
};

TEST_F(DrainTest, HostStaysOutUntilItIsRestored) {
  EXPECT_EQ(Drain(0, "node2").ranks(0), 2);
  EXPECT_TRUE(pool_[2]->session.drained());
  EXPECT_TRUE(Is(Drain(2, "", /*undo=*/true).error(), {ErrorKind::kArgument, {}, {"its host"}}));
  EXPECT_EQ(Turn(3), 2);
  EXPECT_EQ(Turn(2), 2);
  EXPECT_FALSE(Drain(0, "node2", /*undo=*/true).has_error());
  EXPECT_FALSE(pool_[2]->session.drained());
  EXPECT_EQ(Turn(2), 3);
}

TEST_F(DrainTest, RefusalsSayWhyAndChangeNothing) {
  const int writes = cluster_.writes;
  EXPECT_TRUE(Is(Drain(3).error(), {ErrorKind::kArgument, {}, {"no worker has that rank"}}));
  EXPECT_TRUE(Is(Drain(0, "node9").error(), {ErrorKind::kArgument, {}, {"\"node1\""}}));
  EXPECT_EQ(cluster_.writes, writes);
  for (const int rank : {0, 1}) EXPECT_FALSE(Drain(rank).has_error());
  EXPECT_TRUE(Is(Drain(2).error(), {ErrorKind::kArgument, {}, {"min_workers=1"}}));
  Add(3);
  EXPECT_TRUE(Is(Drain(2).error(), {ErrorKind::kArgument, {}, {"hand the state"}}));
  EXPECT_FALSE(pool_[2]->session.drained());
}

TEST_F(DrainTest, RepeatDoesNotHitTheRanksNextHolder) {
  EXPECT_EQ(Drain(1, "", false, /*id=*/5).host(), "node1");
  EXPECT_EQ(Turn(3), 2);
  EXPECT_EQ(Drain(1, "", false, /*id=*/5).host(), "node1");
  EXPECT_FALSE(pool_[2]->session.drained());
}

TEST_F(DrainTest, WorkerThatIsAwayDuringAnotherDrainStaysOut) {
  Drain(2);
  ASSERT_EQ(Turn(3), 2);
  pool_[2]->frozen = true;
  cluster_.Restart();
  cluster_.Wait(seconds(1));
  ASSERT_FALSE(Drain(1).has_error());
  pool_[2]->frozen = false;
  cluster_.Wait(seconds(1));
  EXPECT_EQ(Turn(2), 1);
}

TEST_F(DrainTest, WorkerThatClosesAtItsBoundaryHasNotFinishedTheJob) {
  Drain(2);
  for (Worker* worker : pool_) worker->Call(Barrier());
  pool_[2]->Leave();
  pool_[0]->Kill();
  pool_[1]->Kill();
  Worker& spare = Add(3);
  cluster_.Wait(seconds(3));
  ASSERT_TRUE(spare.ok());
  EXPECT_EQ(spare.epoch(), 2);
}

}  // namespace
}  // namespace gradcoord::test
