// Elastic jobs whose size is a multiple of a number.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "server/cluster.h"

namespace gradcoord::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

class MultipleTest : public testing::Test {
 protected:
  Worker& Add() { return *workers_.emplace_back(&cluster_.AddToPool(1, 7, "run1", 2)); }

  void Start(int count) {
    for (int i = 0; i < count; ++i) Add();
    cluster_.Wait(seconds(2));
  }

  // The other members rejoin with their state.
  void Lose(const std::vector<int>& victims, uint64_t progress = 5) {
    for (const int victim : victims) workers_[victim]->Kill();
    cluster_.Wait(seconds(1));
    std::vector<Worker*> survivors = workers_;
    std::erase_if(survivors, [](Worker* worker) { return worker->frozen || worker->waiting(); });
    for (Worker* worker : survivors) worker->Join(progress);
  }

  // By rank, as places in `workers_`.
  std::vector<int> Members() const {
    std::vector<int> members(cluster_.Status().world_size(), -1);
    for (int i = 0; i < std::ssize(workers_); ++i) {
      if (!workers_[i]->frozen && workers_[i]->ok()) members.at(workers_[i]->joined().rank()) = i;
    }
    return members;
  }

  Cluster cluster_{{}, /*stored=*/true};
  std::vector<Worker*> workers_;
};

TEST_F(MultipleTest, NewcomerEndsNoEpochUntilItHasAPartner) {
  Start(1);
  EXPECT_THAT(cluster_.Status().waiting_for(), HasSubstr("1 more worker"));
  Start(2);
  ASSERT_THAT(Members(), ElementsAre(0, 1));
  cluster_.Restart();
  for (const int member : {0, 1}) workers_[member]->Call(Barrier());
  EXPECT_FALSE(workers_[0]->session.ending());
  Add();
  for (const int member : {0, 1}) workers_[member]->Call(Barrier());
  ASSERT_TRUE(workers_[0]->session.ending());
  for (const int member : {0, 1}) workers_[member]->Join(1);
  EXPECT_THAT(Members(), ElementsAre(0, 1, 2, 3));
}

TEST_F(MultipleTest, WholeBlocksStayAndGoFirst) {
  Start(6);
  Lose({0});
  EXPECT_THAT(Members(), ElementsAre(2, 3, 4, 5));
  Add();
  Lose({3}, 6);
  EXPECT_THAT(Members(), ElementsAre(4, 5, 2, 1));
  EXPECT_THAT(workers_[1]->holders(), ElementsAre(0, 1, 2));
}

TEST_F(MultipleTest, BrokenBlocksAreDealtSoThatEveryPlaceIsFilled) {
  Start(7);
  Lose({1, 3, 4});
  EXPECT_THAT(Members(), ElementsAre(0, 5, 2, 6));
}

TEST_F(MultipleTest, BlocksAreKnownAfterARestartWithNoRecord) {
  Start(4);
  workers_[1]->Kill();
  cluster_.store.clear();
  cluster_.Restart();
  Lose({});
  cluster_.Wait(seconds(11));
  EXPECT_THAT(Members(), ElementsAre(2, 3));
}

TEST_F(MultipleTest, SurvivorThatWasLeftOutHoldsTheStateIfNobodyElseDoes) {
  Start(4);
  Lose({3}, 5);
  ASSERT_THAT(Members(), ElementsAre(0, 1));
  Lose({0, 1});
  Start(1);
  EXPECT_THAT(Members(), ElementsAre(2, 4));
  EXPECT_THAT(workers_[4]->holders(), ElementsAre(0));
  EXPECT_EQ(workers_[4]->joined().progress(), 5U);
}

TEST_F(MultipleTest, OtherOrImpossibleMultipleIsRefused) {
  Start(2);
  cluster_.Restart();
  EXPECT_TRUE(Failed(cluster_.AddToPool(1, 7), {ErrorKind::kJoin, {}, {"multiple_of=2"}}));
  for (const int multiple : {-1, 4, 8}) {
    EXPECT_TRUE(Failed(cluster_.AddToPool(5, 7, "other", multiple),
                       {ErrorKind::kJoin, {}, {"multiple_of is"}}));
  }
}

}  // namespace
}  // namespace gradcoord::test
