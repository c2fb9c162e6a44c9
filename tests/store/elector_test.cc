#include <random>
#include <set>

#include "election.h"

namespace gradcoord::server {
namespace {

using std::chrono::milliseconds;

TEST_F(Election, FirstLeadsAndSecondNamesItForAsLongAsItRenews) {
  for (int i = 0; i < 20; ++i) {
    const Time wait = a_.elector.Step();
    b_.elector.Step();
    now_ += wait;
    EXPECT_TRUE(a_.elector.Holds(1));
    EXPECT_FALSE(b_.leading());
    EXPECT_EQ(b_.elector.standing().leader, "a:1");
  }
  EXPECT_GT(now_, 2 * kDuration);
}

TEST_F(Election, SilentLeaderStopsTrustingItsLeaseBeforeItIsTaken) {
  a_.elector.Step();
  const uint64_t store = shelf_->lease.store;
  b_.elector.Step();
  now_ += kDuration - milliseconds(1);
  b_.elector.Step();
  EXPECT_FALSE(a_.holds());
  EXPECT_FALSE(b_.leading());

  now_ += milliseconds(1);
  b_.elector.Step();
  EXPECT_TRUE(b_.elector.Holds(2));
  EXPECT_EQ(shelf_->lease.store, store);

  a_.elector.Step();
  EXPECT_FALSE(a_.leading());
  EXPECT_EQ(a_.elector.standing().leader, "b:1");
  EXPECT_TRUE(a_.elector.standing().failure.ok());
}

TEST_F(Election, SlowWriteIsTrustedFromWhenItBegan) {
  a_.store.BeforeNextWrite([&] { now_ += kDuration; });
  a_.elector.Step();
  EXPECT_TRUE(a_.leading());
  EXPECT_FALSE(a_.holds());
}

TEST_F(Election, LeaseOfAHolderThatIsGoneIsTakenAtOnce) {
  a_.elector.Step();
  b_.store.ReportHolderGone();
  b_.elector.Step();
  EXPECT_TRUE(b_.elector.Holds(2));
}

TEST_F(Election, LeaseThatRanOutBeforeANewcomerCameIsTakenAfterTwoMissedRenewals) {
  a_.elector.Step();
  shelf_->lease.age = kDuration - milliseconds(1);
  b_.elector.Step();
  now_ += 2 * kDuration / 5;
  b_.elector.Step();
  EXPECT_FALSE(b_.leading());
  shelf_->lease.age = kDuration;
  b_.elector.Step();
  EXPECT_TRUE(b_.elector.Holds(2));
}

TEST_F(Election, RestartAtTheHoldersAddressWaitsForTwoMissedRenewals) {
  a_.elector.Step();
  Candidate again(*this, "a:1", Time::zero());
  again.elector.Step();
  now_ += 2 * kDuration / 5 - milliseconds(1);
  again.elector.Step();
  EXPECT_FALSE(again.leading());
  now_ += milliseconds(1);
  again.elector.Step();
  EXPECT_TRUE(again.elector.Holds(2));
}

TEST_F(Election, StoreWithAWrongClockDoesNotDeposeALeaderThatRenews) {
  for (int i = 0; i < 20; ++i) {
    const Time wait = a_.elector.Step();
    shelf_->lease.age = std::chrono::hours(1);
    b_.elector.Step();
    now_ += wait;
    b_.elector.Step();
    EXPECT_TRUE(a_.elector.Holds(1));
    EXPECT_FALSE(b_.leading());
  }
}

TEST_F(Election, ResigningHandsOverAtOnceAndForGood) {
  a_.elector.Step();
  a_.store.FailNextWrite(Fault::kLoseReply);  // So it does not know the lease's version.
  a_.elector.Step();
  a_.elector.Resign();
  a_.elector.Step();
  EXPECT_FALSE(a_.leading());
  b_.elector.Step();
  EXPECT_TRUE(b_.elector.Holds(2));
  a_.elector.Step();
  EXPECT_EQ(a_.elector.standing().leader, "b:1");
  LetLeaseRunOutFor(a_);
  EXPECT_FALSE(a_.leading());
}

TEST_F(Election, ResigningLeavesAnothersLeaseAlone) {
  a_.elector.Step();
  LetLeaseRunOutFor(b_);
  a_.elector.Resign();
  EXPECT_EQ(shelf_->lease.address, "b:1");
}

TEST_F(Election, OutageWithNoRivalKeepsTheTerm) {
  a_.elector.Step();
  a_.store.FailEveryCall(absl::UnavailableError("down"));
  now_ += 10 * kDuration;
  a_.elector.Step();
  EXPECT_TRUE(a_.leading());
  EXPECT_FALSE(a_.holds());
  EXPECT_EQ(a_.elector.standing().failure.message(), "down");

  a_.store.Mend();
  a_.elector.Step();
  EXPECT_TRUE(a_.elector.Holds(1));
  EXPECT_TRUE(a_.elector.standing().failure.ok());
}

TEST_F(Election, RenewalThatFailsInAnyWayKeepsTheTerm) {
  a_.elector.Step();
  for (const Fault fault : {Fault::kLoseWrite, Fault::kLoseReply, Fault::kDelay}) {
    now_ += kDuration;
    a_.store.FailNextWrite(fault);
    a_.elector.Step();
    EXPECT_FALSE(a_.holds());
    if (fault == Fault::kDelay)
      a_.store.BeforeNextWrite([&] { EXPECT_TRUE(a_.store.Deliver().ok()); });
    a_.elector.Step();
    EXPECT_TRUE(a_.elector.Holds(1));
  }
}

TEST_F(Election, ClaimWhoseReplyIsLostIsNotWaitedOut) {
  a_.store.FailNextWrite(Fault::kLoseReply);
  a_.elector.Step();
  EXPECT_FALSE(a_.leading());
  a_.elector.Step();
  EXPECT_TRUE(a_.holds());
}

TEST_F(Election, OfTwoClaimsAtOnceOneWins) {
  a_.store.BeforeNextWrite([&] { b_.elector.Step(); });
  a_.elector.Step();
  EXPECT_TRUE(b_.holds());
  EXPECT_FALSE(a_.leading());
}

TEST_F(Election, DeletedLeaseIsWrittenAgainByItsHolder) {
  a_.elector.Step();
  b_.elector.Step();
  const Lease before = std::exchange(shelf_->lease, {});
  b_.elector.Step();
  EXPECT_FALSE(b_.leading());
  a_.elector.Step();
  EXPECT_TRUE(a_.elector.Holds(1));
  EXPECT_EQ(shelf_->lease.store, before.store);
}

TEST_F(Election, UnderRandomFaultsNoTwoHoldAtOnceAndNoTermHasTwoLeaders) {
  std::mt19937 random(7);
  Candidate* const candidates[] = {&a_, &b_};
  std::set<uint64_t> led[2];
  int delayed[2] = {};
  for (int i = 0; i < 20000; ++i) {
    const size_t who = (i / 50 + (random() % 8 == 0 ? 1 : 0)) % 2;
    Candidate& candidate = *candidates[who];
    now_ += milliseconds(random() % 1500);
    if (delayed[who] > 0 && random() % 4 == 0) {
      --delayed[who];
      candidate.store.Deliver().IgnoreError();
    }
    candidate.store.BeforeNextWrite([&, who] {
      now_ += milliseconds(random() % 1000);
      if (random() % 3 != 0) return;
      const auto fault = static_cast<Fault>(random() % 3);
      delayed[who] += fault == Fault::kDelay ? 1 : 0;
      candidates[who]->store.FailNextWrite(fault);
    });
    candidate.elector.Step();
    ASSERT_FALSE(a_.holds() && b_.holds()) << i;
    if (candidate.leading()) led[who].insert(candidate.term());
  }
  for (const uint64_t term : led[0]) EXPECT_FALSE(led[1].contains(term));
  EXPECT_GT(std::min(led[0].size(), led[1].size()), 100);
}

}  // namespace
}  // namespace gradcoord::server
