// What the page and the metrics make of hangs, stragglers, NaN, drains and post-mortems.

#include <gtest/gtest.h>

#include <chrono>
#include <cmath>

#include "gradcoord/proto/repeated.h"
#include "scene.h"

namespace gradcoord::observe {
namespace {

using std::chrono::minutes;

void Report(v1::JobStatus& job, v1::Phase phase, int64_t phase_ms) {
  for (v1::MemberStatus& member : *job.mutable_members()) {
    member.set_phase(phase);
    member.set_phase_ms(phase_ms);
  }
}

// Ranks 0 and 2 have waited in the engine for 125 s, for rank 1.
v1::JobStatus& WaitInEngine(Scene& scene, v1::Phase phase, int64_t hung_ms) {
  v1::JobStatus& job = scene.Start("run", 3);
  Report(job, v1::PHASE_ENGINE, 125'000);
  job.mutable_members(1)->set_phase(phase);
  job.mutable_members(1)->set_step(6);
  v1::JobStatus::HoldUp& hold_up = *job.mutable_hold_up();
  hold_up.add_waiting(0);
  hold_up.add_waiting(2);
  hold_up.add_behind(1);
  hold_up.set_age_ms(125'000);
  hold_up.set_hung_ms(hung_ms);
  hold_up.set_is_hang(hung_ms >= 60'000);
  scene.now += minutes(60);
  return job;
}

TEST(Culprits, AHangHasItsRankHostPhaseStackAndThoseThatWait) {
  Scene scene;
  v1::JobStatus& job = WaitInEngine(scene, v1::PHASE_DATA, 124'000);
  job.add_stacks()->set_frames("in read\nin train");
  job.mutable_stacks(0)->add_ranks(1);
  const std::string page = scene.Page().body;

  EXPECT_HAS(page, "badge bad'>hang<");
  EXPECT_HAS(page,
             "Rank 1 (node-1) has not moved for 2 min 4 s, in step 6, in phase &#34;data&#34;. "
             "Ranks 0, 2 have waited 2 min 5 s for it.");
  EXPECT_HAS(page, ">in read</li><li class='name'>in train<");
  EXPECT_HAS(page, ">1 hung</span><span class='dot calm'>2 waiting<");
  EXPECT_EQ(scene.Of("hang_seconds"), 124);
  EXPECT_EQ(scene.Of("culprit_rank", "fault=\"hang\""), 1);
  EXPECT_EQ(scene.Of("idle_seconds"), 0);

  job.mutable_hold_up()->clear_behind();
  job.mutable_hold_up()->set_message("they wait for each other");
  EXPECT_HAS(scene.Page().body, "they wait for each other");
  EXPECT_EQ(scene.Of("culprit_rank", "fault=\"hang\""), -1);
}

TEST(Culprits, AWaitOnARankThatWorksIsNeitherAHangNorIdleness) {
  Scene scene;
  WaitInEngine(scene, v1::PHASE_CHECKPOINT, 0);

  EXPECT_HAS(scene.Page().body, "badge calm'>waiting<");
  EXPECT_HAS(scene.Page().body, "Rank 1 (node-1) is still working, in step 6");
  EXPECT_EQ(scene.Of("wait_seconds"), 125);
  EXPECT_EQ(scene.Of("hang_seconds"), 0);
  EXPECT_EQ(scene.Of("idle_seconds"), 0);
  EXPECT_EQ(scene.Of("culprit_rank", "fault=\"hang\""), -1);
}

TEST(Culprits, OnlyAJobThatTrainsOrFormsAndShowsNoLifeIsIdle) {
  Scene scene;
  v1::JobStatus& job = scene.Start("run", 2);
  scene.Send({.kind = Scene::Kind::kRoundEnded, .job = "run", .epoch = 1, .call = "barrier"});
  scene.now += minutes(60);
  Report(job, v1::PHASE_OTHER, 3'600'000);
  EXPECT_EQ(scene.Of("idle_seconds"), 0);
  EXPECT_HAS(scene.Page().body, ">running<");

  scene.Refuse("run", ErrorKind::kMembershipChanged, "a node was lost");
  job.set_state(v1::JobStatus::STATE_FORMING);
  scene.now += minutes(1);
  EXPECT_EQ(scene.Of("idle_seconds"), 60);

  job.set_state(v1::JobStatus::STATE_RUNNING);
  Report(job, v1::PHASE_DATA, 3'600'000);  // Of its first step.
  scene.now += minutes(39);
  EXPECT_EQ(scene.Of("idle_seconds"), 2400);
  EXPECT_HAS(scene.Page().body, ">idle<");

  job.mutable_members(1)->set_phase(v1::PHASE_EVALUATION);
  EXPECT_EQ(scene.Of("busy_ranks"), 1);
  EXPECT_HAS(scene.Page().body, "badge calm'>evaluation<");

  job.mutable_members(1)->set_phase_ms(500);
  EXPECT_EQ(scene.Of("idle_seconds"), 0.5);
  job.mutable_members(1)->set_state(v1::MemberStatus::STATE_LOST);
  EXPECT_EQ(scene.Of("idle_seconds"), 2400);
  EXPECT_EQ(scene.Of("busy_ranks"), 0);
}

TEST(Culprits, AStragglerIsSetBesideTheMedianRankInSeriesThatDoNotGrowWithTheJob) {
  const auto start = [](Scene& scene, int size) {
    v1::JobStatus& job = scene.Start("run", size);
    Report(job, v1::PHASE_DATA, 0);
    for (v1::MemberStatus& member : *job.mutable_members()) {
      proto::Pad(member.mutable_work_us(), v1::Phase_ARRAYSIZE);
      member.set_work_us(v1::PHASE_DATA, member.rank() == 1 ? 150'000 : 20'000);
      member.set_work_us(v1::PHASE_BACKWARD, 50'000);
    }
    job.mutable_straggler()->set_rank(1);
    job.mutable_straggler()->set_host("node-1");
    job.mutable_straggler()->set_lost_us(6'000'000);
  };
  Scene scene;
  Scene large;
  start(scene, 3);
  start(large, 4096);
  const std::string page = scene.Page().body;

  EXPECT_HAS(page, "Rank 1 (node-1) is slow");
  EXPECT_HAS(page, "has lost 6 s to it");
  EXPECT_HAS(page, "rank 1 (node-1)</td><td class='number'>150 ms</td><td class='number'>50 ms<");
  EXPECT_HAS(page, "median rank</td><td class='number'>20 ms<");
  EXPECT_HAS(page, "<rect class='backward' x='750' width='250'");
  EXPECT_EQ(scene.Of("culprit_rank", "fault=\"straggler\""), 1);
  EXPECT_EQ(scene.Of("straggler_lost_seconds"), 6);
  EXPECT_EQ(scene.Of("work_seconds", R"(of="slowest",phase="data")"), 0.15);
  EXPECT_EQ(scene.Of("work_seconds", R"(of="median",phase="data")"), 0.02);
  EXPECT_EQ(large.Metrics().size(), scene.Metrics().size());
  EXPECT_LT(large.Page().body.size(), 80 << 10);
}

TEST(Culprits, ANanIsBlamedOnItsOriginAndNeverOnItsHolders) {
  Scene scene;
  v1::JobHistory& history = *scene.Start("run", 4).mutable_history();
  v1::JobHistory::Step& step = *history.add_nonfinite();
  step.set_number(7);
  step.set_origin_host("node-2");
  v1::Origin& origin = *step.mutable_origin();
  origin.add_ranks(2);
  origin.set_microbatch(3);
  origin.set_parameter("head");
  origin.set_place(v1::Origin::PLACE_GRADIENT);
  *history.add_steps() = step;
  history.set_nonfinite_steps(1);

  EXPECT_HAS(scene.Page().body, "badge watch'>not finite<");
  EXPECT_HAS(scene.Page().body,
             "on rank 2 (node-2), in the gradient of &#34;head&#34;, in microbatch 3.");
  EXPECT_EQ(scene.Of("culprit_rank", "fault=\"nonfinite\""), 2);

  history.clear_steps();
  origin.clear_place();
  EXPECT_HAS(scene.Page().body, ">running<");
  EXPECT_HAS(scene.Page().body, ">not seen before the sum<");
  EXPECT_EQ(scene.Of("culprit_rank", "fault=\"nonfinite\""), -1);
}

TEST(Culprits, ANanInTheStepsOfAGroupIsOneLineOfTheErrors) {
  Scene scene;
  scene.Start("run", 4);
  server::Event event = Scene::StepEvent("run", 1, 1, std::nan(""));
  event.whole_job = false;
  for (int i = 0; i < 50; ++i) scene.Send(event);

  EXPECT_EQ(CountOf(scene.Page().body, "NaN or infinity first appeared on rank 1."), 1);
  EXPECT_HAS(scene.Page().body, ">50 times<");
}

TEST(Culprits, DrainedWorkersAreToldFromSpares) {
  Scene scene;
  v1::JobStatus& job = scene.Start("run", 2);
  job.add_unranked();
  job.add_unranked()->set_drained(true);
  job.mutable_members(1)->set_drained(true);
  job.add_drained_hosts("node-9");

  EXPECT_EQ(CountOf(scene.Page().body, ">drained<"), 2);
  EXPECT_HAS(scene.Page().body, ">1 with no rank<");
  EXPECT_HAS(scene.Page().body, ">node-9<");
  EXPECT_EQ(scene.Of("drained_workers"), 2);
  EXPECT_EQ(scene.Of("drained_hosts"), 1);
}

TEST(Culprits, EveryEndedJobCanBeFoundAndHasOneSeries) {
  Scene scene;
  scene.Start("live", 1);
  const size_t series = scene.Metrics().size();
  for (int i = 0; i < 99; ++i) scene.End("old-" + std::to_string(i), "");
  scene.End("run", "rank 1 raised MemoryError");

  EXPECT_HAS(scene.Page().body, "<h1 class='name'>live<");
  EXPECT_HAS(scene.Page().body, "href='?ended=1&#38;from=10#ended'");
  EXPECT_HAS(scene.Page({{"ended", "1"}, {"from", "90"}}).body, "rank 1 raised MemoryError");
  EXPECT_EQ(CountOf(scene.Page({{"ended", "1"}, {"q", "old-98"}}).body, ">old-"), 1);
  const Response post_mortem = scene.Page({{"job", "run"}});
  EXPECT_EQ(post_mortem.status, 200);
  EXPECT_HAS(post_mortem.body, "in epoch 1, after step 41, on rank 1 (node-1, pid 12).");
  EXPECT_HAS(post_mortem.body, "ended 1 min 30 s ago");
  EXPECT_EQ(scene.Metrics().size(), series + 100);
  EXPECT_EQ(scene.Metrics().at("gradcoord_ended_jobs{outcome=\"failed\"}"), 1);
  EXPECT_EQ(scene.Of("end_time_seconds", "outcome=\"failed\""), 1'000'000 - 90);
}

}  // namespace
}  // namespace gradcoord::observe
