#include <gtest/gtest.h>

#include <algorithm>
#include <string>

#include "status/text.h"

namespace gradcoord::cli {
namespace {

using Member = v1::MemberStatus;

// Every rank but `late` waits in round 8.
v1::JobStatus& AddJob(v1::StatusReply& reply, const std::string& name, int size, int late) {
  reply.set_version("1.2.3");
  v1::JobStatus& job = *reply.add_jobs();
  job.set_name(name);
  job.set_state(v1::JobStatus::STATE_RUNNING);
  job.set_epoch(1);
  job.set_world_size(size);
  v1::GroupStatus& group = *job.add_groups();
  group.set_rounds(7);
  group.set_usually_last_rank(late);
  group.set_usually_last_rounds(6);
  v1::GroupStatus::PastRound& past = *group.add_recent_rounds();
  past.set_sequence(7);
  past.set_call("step");
  past.set_duration_us(350);
  past.set_last_rank(late);
  v1::GroupStatus::OpenRound& round = *group.mutable_open_round();
  round.set_sequence(8);
  round.set_call("step");
  round.set_age_ms(3200);
  for (int rank = 0; rank < size; ++rank) {
    Member& member = *job.add_members();
    member.set_rank(rank);
    member.set_state(rank == late ? Member::STATE_WORKING : Member::STATE_WAITING);
    member.set_host("node-" + std::to_string(rank / 8));
    member.set_pid(100 + rank);
    member.set_last_sequence(rank == late ? 7 : 8);
    member.set_last_call("step");
    group.add_ranks(rank);
    rank == late ? round.add_missing_ranks(rank) : round.add_waiting_ranks(rank);
  }
  return job;
}

testing::AssertionResult Has(const std::string& report, const std::string& part) {
  if (report.find(part) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "no \"" << part << "\" in\n" << report;
}

TEST(StatusReport, OneLateRankOf4096IsTheOnlyRow) {
  v1::StatusReply reply;
  AddJob(reply, "big", 4096, 3000);
  EXPECT_EQ(StatusReport("here:1", reply), R"(gradcoord 1.2.3 at here:1: 1 job

job "big": running, epoch 1, 4096 ranks
  RANK  STATE    HOST      PID   SILENT  LAST ROUND
  3000  working  node-375  3100  0 ms    7 (step)
  4095 more waiting: ranks 0-2999, 3001-4095

  whole job (ranks 0-4095): 7 rounds; usually last: rank 3000, in 6
    round 8 (step), open for 3.2 s: ranks 0-2999, 3001-4095 wait on rank 3000
    ROUND  CALL  TAG  TOOK    LAST RANK  RESULT
    7      step  -    350 us  3000       ok
)");
}

TEST(StatusReport, ThousandsOfLostRanksAndGroupsFitAScreenWithTheWorstShown) {
  v1::StatusReply reply;
  v1::JobStatus& job = AddJob(reply, "big", 4096, 1);
  for (int rank = 0; rank < 4096; rank += 2) {
    job.mutable_members(rank)->set_state(Member::STATE_LOST);
    v1::GroupStatus& group = *job.add_groups();
    group.set_name("pair" + std::to_string(rank));
    group.add_ranks(rank);
    group.add_ranks(rank + 1);
  }
  job.mutable_members(4000)->set_silent_ms(12'000);
  v1::Error& failure = *job.mutable_groups(2000)->mutable_failure();
  failure.set_kind(v1::ERROR_KIND_ORDER);
  failure.set_message("calls differ");

  const std::string report = StatusReport("here:1", reply);
  EXPECT_LE(std::count(report.begin(), report.end(), '\n'), 35) << report;
  EXPECT_TRUE(Has(report, "4000  lost   node-500  4100  12 s"));
  EXPECT_TRUE(Has(report, "2040 more lost"));
  EXPECT_TRUE(Has(report, "(ranks 3998, 3999): 0 rounds\n    OrderError: calls differ\n"));
  EXPECT_TRUE(Has(report, "2045 more groups: 0 failed, 0 with an open round"));
}

TEST(StatusReport, ManyJobsGetALineEach) {
  v1::StatusReply reply;
  for (int i = 0; i < 5; ++i) AddJob(reply, "run" + std::to_string(i), 8, i);
  reply.mutable_jobs(4)->mutable_failure()->set_kind(v1::ERROR_KIND_STALL);
  const std::string report = StatusReport("here:1", reply);
  EXPECT_TRUE(Has(report, "\nrun3  running  1      8      waits on rank 3 for 3.2 s\n"));
  EXPECT_TRUE(Has(report, "\nrun4  running  1      8      StallError\n"));
}

TEST(StatusReport, ControlCharactersInEveryNameAreEscaped) {
  const std::string name = "a\x1b[2J\r\xc2\x9b";
  v1::StatusReply reply;
  v1::JobStatus& job = AddJob(reply, name, 2, 1);
  reply.set_version(name);
  job.mutable_failure()->set_message(name);
  Member& member = *job.mutable_members(0);
  member.set_host(name);
  member.set_last_group(name);
  member.set_last_call(name);
  v1::GroupStatus& group = *job.mutable_groups(0);
  group.set_name(name);
  group.mutable_failure()->set_message(name + name);
  group.mutable_open_round()->set_call(name);
  group.mutable_open_round()->set_tag(name);
  group.mutable_recent_rounds(0)->set_call(name);
  group.mutable_recent_rounds(0)->set_tag(name);

  std::string report = StatusReport("here:1", reply);
  for (int i = 0; i < 4; ++i) AddJob(reply, name, 1, 0);
  report += StatusReport("here:1", reply);
  EXPECT_EQ(report.find_first_of("\x1b\r\x9b"), std::string::npos) << report;
  EXPECT_TRUE(Has(report, R"(job "a\x1b[2J\x0d\xc2\x9b")"));
}

TEST(StatusReport, ElasticJobGivesItsBoundsItsWaitAndItsUnrankedWorkers) {
  v1::StatusReply reply;
  v1::JobStatus& job = AddJob(reply, "pool", 2, 0);
  job.mutable_members()->RemoveLast();
  job.set_min_workers(2);
  job.set_max_workers(8);
  job.set_waiting_for("its members to rejoin");
  job.add_unranked()->set_host("spare\x1b");
  reply.set_store_error("it is full");
  const std::string report = StatusReport("here:1", reply);
  EXPECT_TRUE(Has(report, "1 job\nthe store is failing: it is full\n"));
  EXPECT_TRUE(Has(report, "2 ranks (elastic, 2 to 8)\n  waiting for its members to rejoin\n"));
  EXPECT_TRUE(Has(report, "1 worker without a rank: spare\\x1b (pid 0)\n"));
  EXPECT_FALSE(Has(report, "not joined"));
}

TEST(StatusReport, TruncatedMembersAreNotCalledAbsent) {
  v1::StatusReply reply;
  v1::JobStatus& job = AddJob(reply, "run", 4, 0);
  job.mutable_members()->RemoveLast();
  EXPECT_TRUE(Has(StatusReport("here:1", reply), "not joined: rank 3\n"));
  job.set_truncated(true);
  EXPECT_FALSE(Has(StatusReport("here:1", reply), "not joined"));
  EXPECT_TRUE(Has(StatusReport("here:1", reply), "left out"));
}

}  // namespace
}  // namespace gradcoord::cli
