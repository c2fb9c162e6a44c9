#include "gradcoord/server/record_writer.h"

#include "election.h"

namespace gradcoord::server {
namespace {

// The records that it has taken over, when it has them all.
absl::StatusOr<std::vector<StoredJob>> TakeOver(RecordWriter& writer) {
  while (!writer.has_all()) {
    if (absl::Status status = writer.TakeNext(); !status.ok()) return status;
  }
  std::vector<StoredJob> jobs = writer.findings().jobs;
  std::erase_if(jobs, [](const StoredJob& job) { return job.version.empty(); });
  return jobs;
}

// a_ leads term 1, and has stored one job.
class RecordWriters : public Election {
 protected:
  void SetUp() override {
    a_.elector.Step();
    ASSERT_TRUE(TakeOver(old_).value().empty());
    ASSERT_TRUE(old_.Write("run", "first").ok());
  }

  // The old leader goes on believing in its lease, so only the records can stop it.
  void Usurp() {
    b_.store.ReportHolderGone();
    b_.elector.Step();
  }

  std::string Record(const std::string& job = "run") const { return shelf_->jobs.at(job).record; }

  RecordWriter old_{a_.store, a_.elector, 1};
  RecordWriter new_{b_.store, b_.elector, 2};
};

TEST_F(RecordWriters, WriteAfterAFailureOfAnyKindIsTheOneThatStays) {
  for (const Fault fault : {Fault::kLoseWrite, Fault::kLoseReply, Fault::kDelay}) {
    a_.store.FailNextWrite(fault);
    EXPECT_FALSE(old_.Write("run", "doubtful").ok());
    EXPECT_TRUE(old_.Write("run", "sure").ok());
    if (fault == Fault::kDelay) {
      EXPECT_TRUE(absl::IsAborted(a_.store.Deliver()));
    }
    EXPECT_EQ(Record(), "sure");
  }
}

TEST_F(RecordWriters, OwnLateWriteThatLandsFirstIsOverwritten) {
  a_.store.FailNextWrite(Fault::kDelay);
  EXPECT_FALSE(old_.Write("run", "late").ok());
  a_.store.BeforeNextWrite([&] { EXPECT_TRUE(a_.store.Deliver().ok()); });
  EXPECT_TRUE(old_.Write("run", "sure").ok());
  EXPECT_EQ(Record(), "sure");
}

TEST_F(RecordWriters, RemovalMayBeRepeated) {
  a_.store.FailNextWrite(Fault::kLoseReply);
  EXPECT_FALSE(old_.Write("run", std::nullopt).ok());
  EXPECT_TRUE(old_.Write("run", std::nullopt).ok());
  EXPECT_TRUE(shelf_->jobs.empty());
}

TEST_F(RecordWriters, DeposedLeaderCanNeitherWriteNorRemoveAndLearnsWhy) {
  Usurp();
  ASSERT_EQ(TakeOver(new_).value().at(0).record, "first");
  ASSERT_TRUE(a_.holds());
  EXPECT_FALSE(old_.Write("run", "stale").ok());
  EXPECT_FALSE(a_.leading());
  EXPECT_FALSE(old_.Write("run", std::nullopt).ok());
  EXPECT_EQ(Record(), "first");
}

TEST_F(RecordWriters, OldLeadersWriteInFlightCannotLandAfterATakeover) {
  a_.store.FailNextWrite(Fault::kDelay);
  EXPECT_FALSE(old_.Write("run", "late").ok());
  Usurp();
  ASSERT_TRUE(TakeOver(new_).ok());
  EXPECT_TRUE(absl::IsAborted(a_.store.Deliver()));
}

TEST_F(RecordWriters, OldLeadersWriteBetweenListingAndFencingIsTakenOver) {
  Usurp();
  b_.store.BeforeNextWrite([&] { EXPECT_TRUE(old_.Write("run", "second").ok()); });
  EXPECT_EQ(TakeOver(new_).value().at(0).record, "second");
  EXPECT_EQ(shelf_->jobs.at("run").term, 2);
}

TEST_F(RecordWriters, JobRemovedBetweenListingAndFencingStaysRemoved) {
  Usurp();
  b_.store.BeforeNextWrite([&] { EXPECT_TRUE(old_.Write("run", std::nullopt).ok()); });
  EXPECT_TRUE(TakeOver(new_).value().empty());
  EXPECT_TRUE(shelf_->jobs.empty());
}

TEST_F(RecordWriters, TakeoverThatFailsHalfWayMayBeRepeated) {
  ASSERT_TRUE(old_.Write("second", "other").ok());
  Usurp();
  b_.store.BeforeNextWrite(
      [&] { b_.store.BeforeNextWrite([&] { b_.store.FailNextWrite(Fault::kLoseReply); }); });
  EXPECT_FALSE(TakeOver(new_).ok());
  EXPECT_EQ(TakeOver(new_).value().size(), 2);
  EXPECT_EQ(Record(), "first");
  EXPECT_EQ(Record("second"), "other");
}

TEST_F(RecordWriters, NewJobThatLandsAfterATakeoverIsNotAnnouncedAndIsOverwritten) {
  a_.store.BeforeNextWrite([&] {
    LetLeaseRunOutFor(b_);
    EXPECT_EQ(TakeOver(new_).value().size(), 1);
  });
  EXPECT_FALSE(old_.Write("fresh", "unseen").ok());
  EXPECT_EQ(Record("fresh"), "unseen");
  EXPECT_TRUE(new_.Write("fresh", "seen").ok());
  EXPECT_EQ(Record("fresh"), "seen");
}

TEST_F(RecordWriters, WithoutItsLeaseALeaderWritesNothing) {
  now_ += kDuration;
  EXPECT_FALSE(old_.Write("run", "second").ok());
  EXPECT_EQ(Record(), "first");
}

TEST_F(RecordWriters, RecordsThatOutliveTheirLeaseRaiseTheNextTerm) {
  shelf_->jobs.at("run").term = 40;
  shelf_->lease = {};
  b_.elector.Step();
  RecordWriter outranked(b_.store, b_.elector, b_.term());
  EXPECT_FALSE(TakeOver(outranked).ok());
  b_.elector.Step();
  ASSERT_TRUE(b_.elector.Holds(41));
  RecordWriter later(b_.store, b_.elector, 41);
  EXPECT_EQ(TakeOver(later).value().at(0).record, "first");
}

TEST_F(RecordWriters, JobThatIsWantedIsFencedWithOneWriteAndTakenOnlyOnce) {
  for (int i = 0; i < 100; ++i) ASSERT_TRUE(old_.Write("idle" + std::to_string(i), "idle").ok());
  a_.store.FailNextWrite(Fault::kDelay);
  EXPECT_FALSE(old_.Write("run", "late").ok());
  Usurp();
  const int writes = shelf_->writes;
  ASSERT_TRUE(new_.Take("run").ok());
  EXPECT_EQ(shelf_->writes, writes + 1);
  EXPECT_TRUE(absl::IsAborted(a_.store.Deliver()));
  ASSERT_TRUE(new_.Write("run", "second").ok());

  // Until its turn comes, the old leader may still write another job, and nothing is lost.
  ASSERT_TRUE(new_.TakeNext().ok());
  ASSERT_TRUE(old_.Write("idle0", "newer").ok());
  const std::vector<StoredJob> jobs = TakeOver(new_).value();
  ASSERT_EQ(jobs.size(), 101);
  EXPECT_EQ(jobs[0].record, "first");
  EXPECT_EQ(jobs[1].record, "newer");
  EXPECT_EQ(Record(), "second");
}

TEST_F(RecordWriters, RecordThatCannotBeWrittenHoldsUpNoOther) {
  for (int i = 0; i < 20; ++i) ASSERT_TRUE(old_.Write("job" + std::to_string(i), "other").ok());
  shelf_->stuck = {"job0"};
  Usurp();
  EXPECT_FALSE(TakeOver(new_).ok());
  EXPECT_FALSE(TakeOver(new_).ok());
  EXPECT_EQ(new_.findings().jobs.size(), 20);
  shelf_->stuck.clear();
  EXPECT_EQ(TakeOver(new_).value().size(), 21);
}

}  // namespace
}  // namespace gradcoord::server
