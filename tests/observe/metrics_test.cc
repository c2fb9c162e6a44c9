#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "scene.h"

namespace gradcoord::observe {
namespace {

using Kind = server::Event::Kind;

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

TEST(Metrics, OfANewJobHaveTheCountersThatAlertsUseAtZeroAndNoLoss) {
  Scene scene;
  scene.Start("run", 2);

  EXPECT_EQ(scene.Of("steps_total"), 0);
  EXPECT_EQ(scene.Of("nonfinite_steps_total"), 0);
  EXPECT_EQ(scene.Of("replica_drifts_total"), 0);
  EXPECT_EQ(scene.Of("refusals_total", "reason=\"finished\""), 0);
  EXPECT_EQ(scene.Of("epochs_total"), 1);
  EXPECT_EQ(scene.Of("state", "state=\"running\""), 1);
  EXPECT_EQ(scene.Of("state", "state=\"failed\""), 0);
  EXPECT_FALSE(Has(scene.MetricsText(), "gradcoord_job_loss"));
}

TEST(Metrics, GiveTheLastStepAndCountAll) {
  Scene scene;
  scene.Start("run", 2);
  scene.Step("run", 7, 3.5, 0.5);
  scene.Step("run", 8, kNaN, 0.5);
  scene.Step("run", 9, 3, kNaN);
  EXPECT_TRUE(std::isnan(scene.Of("gradient_norm")));
  scene.now += std::chrono::seconds(5);
  scene.Step("run", 10, 2.25, 4);

  EXPECT_EQ(scene.Of("step"), 10);
  EXPECT_EQ(scene.Of("loss"), 2.25);
  EXPECT_EQ(scene.Of("weight"), 100);
  EXPECT_EQ(scene.Of("gradient_norm"), 4);
  EXPECT_EQ(scene.Of("clip_coefficient"), 0.25);
  EXPECT_EQ(scene.Of("steps_total"), 4);
  EXPECT_EQ(scene.Of("clipped_steps_total"), 1);
  EXPECT_EQ(scene.Of("nonfinite_steps_total"), 2);
  EXPECT_EQ(scene.Of("rounds_total", "call=\"finish_step\""), 4);
  EXPECT_EQ(scene.Of("round_duration_seconds_bucket", "le=\"0.0025\""), 0);
  EXPECT_EQ(scene.Of("round_duration_seconds_bucket", "le=\"0.005\""), 4);
  EXPECT_DOUBLE_EQ(scene.Of("round_wait_seconds_sum"), 0.008);
  EXPECT_EQ(scene.Of("last_round_time_seconds") - scene.Of("start_time_seconds"), 5);
}

TEST(Metrics, KeepMeasuresAndGroupsOutOfTheGauges) {
  Scene scene;
  scene.Start("run", 2);
  server::Event event = Scene::StepEvent("run", 2, 0, 0.5);
  event.has_loss = false;
  scene.Send(event);
  event = Scene::StepEvent("run", 50, 9, 9);
  event.whole_job = false;
  scene.Send(event);
  event.whole_job = true;
  event.call = "measure";
  scene.Send(event);

  EXPECT_EQ(scene.Of("step"), 2);
  EXPECT_EQ(scene.Of("gradient_norm"), 0.5);
  EXPECT_EQ(scene.Of("steps_total"), 2);
  EXPECT_FALSE(Has(scene.MetricsText(), "gradcoord_job_loss"));
}

TEST(Metrics, LeaveAVetoedStepOut) {
  Scene scene;
  scene.Start("run", 2);
  scene.Step("run", 1, 2, 0.5);
  server::Event event = Scene::StepEvent("run", 2, 0, std::nan(""));
  auto vetoed = std::make_shared<v1::StepResult>(*event.step);
  vetoed->add_vetoed_by(1);
  event.step = vetoed;
  scene.Send(event);

  EXPECT_EQ(scene.Of("steps_total"), 1);
  EXPECT_EQ(scene.Of("nonfinite_steps_total"), 0);
  EXPECT_EQ(scene.Of("gradient_norm"), 0.5);
}

TEST(Metrics, ShowAStallWhileItLasts) {
  Scene scene;
  Scene::Stall(scene.Start("run", 4), 2, 90'500);

  EXPECT_EQ(scene.Of("open_round_age_seconds"), 90.5);
  EXPECT_EQ(scene.Of("awaited_ranks"), 1);
  EXPECT_EQ(scene.Of("members", "state=\"waiting\""), 3);
}

TEST(Metrics, CountDriftWhetherRefusedOrWarnedOf) {
  Scene scene;
  scene.Start("run", 2);
  scene.Refuse("run", ErrorKind::kReplica, "copies differ");
  scene.Send({Kind::kWarning, "run", 1, Error{ErrorKind::kReplica, "copies differ"}});
  scene.Send({Kind::kWarning, "run", 1, Error{ErrorKind::kStall, "a long wait"}});

  EXPECT_EQ(scene.Of("replica_drifts_total"), 2);
  EXPECT_EQ(scene.Of("refusals_total", "reason=\"replica\""), 1);
  EXPECT_EQ(scene.Of("refusals_total", "reason=\"stall\""), 0);
}

TEST(Metrics, OfAJobEndWithItThoughItsRefusalsStayCounted) {
  Scene scene;
  scene.Start("run", 2);
  scene.Step("run", 1, 1, 1);
  scene.Refuse("run", ErrorKind::kOrder, "calls differ");
  scene.Send({Kind::kJobEnded, "run"});

  EXPECT_FALSE(Has(scene.MetricsText(), "training_job"));
  EXPECT_EQ(scene.Metrics().at("gradcoord_refusals_total{reason=\"order\"}"), 1);
  scene.Send({Kind::kJobStarted, "run"});
  EXPECT_EQ(scene.Of("steps_total"), 0);
}

TEST(Metrics, FollowLeadershipAndAStandbyHasNoJobs) {
  Scene scene;
  scene.Start("run", 2);
  scene.monitor.OnRole(Monitor::Role::kLeaderWithoutLease, 0);
  EXPECT_EQ(scene.Metrics().at("gradcoord_leader"), 1);
  EXPECT_EQ(scene.Metrics().at("gradcoord_lease_held"), 0);
  EXPECT_EQ(scene.Metrics().at("gradcoord_jobs"), 1);

  scene.monitor.OnRole(Monitor::Role::kStandby, 0);
  EXPECT_EQ(scene.Metrics().at("gradcoord_leader"), 0);
  EXPECT_FALSE(Has(scene.MetricsText(), "training_job"));

  scene.monitor.OnRole(Monitor::Role::kLeader, 3);
  scene.monitor.OnStoreWrite(false, Time{500'000});
  const auto metrics = scene.Metrics();
  EXPECT_EQ(metrics.at("gradcoord_term"), 3);
  EXPECT_EQ(metrics.at("gradcoord_terms_led_total"), 2);
  EXPECT_EQ(metrics.at("gradcoord_store_writes_total{result=\"error\"}"), 1);
  EXPECT_EQ(metrics.at("gradcoord_store_write_duration_seconds_sum"), 0.5);
}

TEST(Metrics, GainNothingFromRefusedJoinsOfManyNames) {
  Scene scene;
  const size_t series = scene.Metrics().size();
  for (int i = 0; i < 200; ++i) {
    const std::string name = std::to_string(i) + std::string(5000, 'x');
    scene.Refuse(name, ErrorKind::kJoin, "cannot join " + name);
  }

  EXPECT_EQ(scene.Metrics().size(), series);
  EXPECT_EQ(scene.Metrics().at("gradcoord_refusals_total{reason=\"join\"}"), 200);
  const std::vector<Incident> kept = scene.monitor.coordinator().of_no_job;
  EXPECT_EQ(kept.size(), CoordinatorLog::kIncidents);
  EXPECT_LT(kept.back().job.size() + kept.back().message.size(), 2000);
}

TEST(Metrics, KeepAJobsNameInsideItsLabel) {
  Scene scene;
  scene.Start("a\"} 1 forged{b=\"\\", 1);
  scene.Start("a\"} 1\nforged{b=\"\\", 1);

  EXPECT_EQ(scene.Metrics().at(R"(gradcoord_job_epoch{training_job="a\"} 1 forged{b=\"\\"})"), 1);
  EXPECT_FALSE(Has(scene.MetricsText(), "\nforged"));
}

TEST(Metrics, EscapeControlCharactersAndStillTellJobsApart) {
  Scene scene;
  const std::vector<std::string> names = {"\x1b\x1b", "\x1b\\x1b", "\\x1b\x1b", "\\x1b\\x1b",
                                          std::string("\0\r\x7f\u009b", 5)};
  for (const std::string& name : names) scene.Start(name, 1);

  const auto is_epoch = [](const auto& sample) {
    return Has(sample.first, "gradcoord_job_epoch{");
  };
  EXPECT_EQ(std::ranges::count_if(scene.Metrics(), is_epoch), names.size());
  EXPECT_EQ(scene.Metrics().at(R"(gradcoord_job_epoch{training_job="\\x1b\\x1b",escaped="true"})"),
            1);
  const auto is_text = [](char c) { return c == '\n' || (c >= ' ' && c <= '~'); };
  EXPECT_TRUE(std::ranges::all_of(scene.MetricsText(), is_text));
}

TEST(Metrics, ForOneJobsTokenTellNothingOfOthers) {
  Scene scene;
  scene.filter = [](std::string_view job) { return job == "run"; };
  scene.Start("run", 2);
  const std::string alone = scene.MetricsText();
  scene.Start("other", 2);
  scene.Refuse("other", ErrorKind::kOrder, "calls differ");
  scene.End("a third", "calls differ");
  scene.monitor.OnStoreWrite(true, Time{1});

  EXPECT_EQ(scene.MetricsText(), alone);
  EXPECT_EQ(scene.Of("world_size"), 2);
}

}  // namespace
}  // namespace gradcoord::observe
