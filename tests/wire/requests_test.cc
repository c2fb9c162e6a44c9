// Requests that gradcoord's own client would not send, or sends only after a fault.

#include "gradcoord/core/limits.h"
#include "wire_test.h"

namespace gradcoord::wire {
namespace {

// Returns once the coordinator has handled all that was sent before.
void Sync(RawStream& stream) {
  v1::WorkerMessage message;
  message.mutable_heartbeat();
  stream.Send(message);
  Await(stream, Body::kPulse);
}

v1::WorkerMessage Resume(int rank, uint64_t attempt) {
  v1::WorkerMessage message = Join(rank, 2);
  message.mutable_join()->set_attempt(attempt);
  message.mutable_join()->set_epoch(1);
  message.mutable_join()->set_resume(true);
  return message;
}

void ExpectRound(RawStream& zero, RawStream& one, uint64_t sequence, uint64_t epoch = 1) {
  zero.Send(Sum(sequence, 10, epoch));
  one.Send(Sum(sequence, 1, epoch));
  EXPECT_EQ(AwaitSum(zero), 11);
  EXPECT_EQ(AwaitSum(one), 11);
}

TEST_F(WireTest, IdenticalRetryIsCountedOnceAndGetsTheSameAnswer) {
  Start();
  auto [zero, one] = FormPair();
  zero.Send(Sum(1, 10));
  zero.Send(Sum(1, 10));
  Sync(zero);
  one.Send(Sum(1, 1));
  EXPECT_EQ(AwaitSum(zero), 11);
  EXPECT_EQ(AwaitSum(one), 11);

  one.Send(Sum(1, 1));
  EXPECT_EQ(AwaitSum(one), 11);
  ExpectRound(zero, one, 2);
}

TEST_F(WireTest, ChangedRetryFailsTheGroupAndNamesItsSender) {
  Start();
  auto [zero, one] = FormPair();
  one.Send(Sum(1, 1));
  one.Send(Sum(1, 2));
  const Error error = AwaitError(one);
  EXPECT_TRUE(Is(error, ErrorKind::kOrder, {1}, "two different contributions"));

  zero.Send(Sum(1, 10));
  EXPECT_EQ(AwaitError(zero), error);
}

TEST_F(WireTest, ContributionToAnOldEpochIsRefusedAndNotCounted) {
  Start();
  auto [zero, one] = FormPair();
  for (const int rank : {0, 1}) {
    v1::WorkerMessage rejoin = Join(rank, 2);
    rejoin.mutable_join()->set_epoch(1);
    (rank == 0 ? zero : one).Send(rejoin);
  }
  EXPECT_EQ(Await(zero, Body::kJoined).joined().epoch(), 2U);
  EXPECT_EQ(Await(one, Body::kJoined).joined().epoch(), 2U);

  one.Send(Sum(1, 500, /*epoch=*/1));
  EXPECT_TRUE(Is(AwaitError(one), ErrorKind::kMembershipChanged, {1}, "not in epoch 1"));
  ExpectRound(zero, one, 1, /*epoch=*/2);
}

TEST_F(WireTest, ResumeByAnotherIncarnationIsRefusedWithWhatFollowsIt) {
  Start();
  auto [zero, one] = FormPair();
  v1::WorkerMessage resume = Resume(1, 2);
  resume.mutable_join()->set_incarnation(77);
  RawStream& stale = Open(resume);
  stale.Send(Sum(1, 500));

  EXPECT_TRUE(Is(AwaitGoodbye(stale), ErrorKind::kMembershipChanged, {1}, "no longer in epoch"));
  ExpectRound(zero, one, 1);
}

TEST_F(WireTest, NewerStreamTakesOverAndADelayedOneDoesNot) {
  Start();
  auto [zero, one] = FormPair();
  RawStream& newer = Open(Resume(1, 3));
  Await(newer, Body::kJoined);
  EXPECT_TRUE(Is(AwaitGoodbye(one), ErrorKind::kUnavailable, {}, "newer stream"));

  EXPECT_TRUE(Is(AwaitGoodbye(Open(Resume(1, 2))), ErrorKind::kUnavailable, {}, "newer stream"));
  ExpectRound(zero, newer, 1);
}

TEST_F(WireTest, BytesThatAreNoMessageEndTheStreamWithAReason) {
  Start();
  const std::string join = Join(0, 1).SerializeAsString();
  const std::pair<std::string, std::string> cases[] = {
      {"\xff\xff\xff", "not a valid"},
      {join.substr(0, join.size() - 1), "not a valid"},
      {"", "empty"},
  };
  for (const auto& [bytes, phrase] : cases) {
    RawStream& stream = Open();
    stream.SendBytes(bytes);
    EXPECT_TRUE(Is(AwaitGoodbye(stream), ErrorKind::kArgument, {}, phrase));
  }
}

TEST_F(WireTest, MemberThatSentBadBytesCanResumeOnANewStream) {
  Start();
  auto [zero, one] = FormPair();
  one.SendBytes("\xff");
  EXPECT_TRUE(Is(AwaitGoodbye(one), ErrorKind::kArgument, {}, "not a valid"));

  RawStream& again = Open(Resume(1, 2));
  Await(again, Body::kJoined);
  ExpectRound(zero, again, 1);
}

TEST_F(WireTest, MessageBeforeJoinEndsTheStream) {
  Start();
  EXPECT_TRUE(Is(AwaitGoodbye(Open(Sum(1, 1))), ErrorKind::kArgument, {}, "begin with Join"));
}

TEST_F(WireTest, RequestAtTheLimitIsReadAndOneByteMoreEndsTheStream) {
  Start();
  RawStream& at_limit = Open();
  at_limit.SendBytes(std::string(limits::kRequestBytes, '\xff'));
  EXPECT_TRUE(Is(AwaitGoodbye(at_limit), ErrorKind::kArgument, {}, "not a valid"));

  RawStream& over = Open();
  over.SendBytes(std::string(limits::kRequestBytes + 1, '\xff'));
  EXPECT_FALSE(over.Read().has_value());
  EXPECT_EQ(over.Finish(), absl::StatusCode::kResourceExhausted);
}

TEST_F(WireTest, JoinOverTheLimitOfJobsOrRanksIsRefused) {
  server::Config config = Patient();
  config.max_jobs = 2;
  config.max_ranks = 5;  // The bystander has one of each.
  Start(config);
  EXPECT_TRUE(Is(AwaitGoodbye(Open(Join(0, 5))), ErrorKind::kJoin, {0}, "--max-ranks"));
  EXPECT_TRUE(Is(AwaitGoodbye(Open(Join(0, 1 << 30))), ErrorKind::kJoin, {}, "world_size"));

  auto [zero, one] = FormPair();
  EXPECT_TRUE(Is(AwaitGoodbye(Open(Join(0, 1, "third"))), ErrorKind::kJoin, {0}, "--max-jobs"));
  ExpectRound(zero, one, 1);
}

}  // namespace
}  // namespace gradcoord::wire
