#include <gtest/gtest.h>

#include "scene.h"

namespace gradcoord::observe {
namespace {

using Kind = server::Event::Kind;

TEST(Page, OfTheOnlyJobShowsItsStepPlotsAndMembers) {
  Scene scene;
  scene.Start("run", 2);
  scene.Step("run", 12345, 2.71828, 0.5);
  const std::string page = scene.Page().body;

  EXPECT_HAS(page, "<dd>12,345</dd>");
  EXPECT_HAS(page, "<dd>2.718</dd>");
  EXPECT_HAS(page, "node-1");
  EXPECT_EQ(CountOf(page, "<figure"), 2);
}

TEST(Page, OfAJobThatEndsMeanwhileLacksOnlyItsPlots) {
  Scene scene;
  scene.Start("other", 1);
  scene.Start("run", 2);
  scene.Step("run", 12345, 2.71828, 0.5);
  const View view(scene.monitor, scene.status, {});
  EXPECT_EQ(CountOf(RenderPage(view, {}).body, "class='spark'"), 1);
  scene.Send({Kind::kJobEnded, "run"});

  EXPECT_EQ(CountOf(RenderPage(view, {}).body, "class='spark'"), 0);
  const std::string page = RenderPage(view, {{"job", "run"}}).body;
  EXPECT_HAS(page, "<dd>12,345</dd>");
  EXPECT_EQ(CountOf(page, "<figure"), 0);
}

TEST(Page, SaysWhatIsWrongWithAJob) {
  Scene scene;
  v1::JobStatus& job = scene.Start("run", 4);
  EXPECT_HAS(scene.Page().body, ">running<");
  scene.Step("run", 1, 1, 1);
  scene.now += std::chrono::minutes(11);
  EXPECT_HAS(scene.Page().body, "For 11 min 0 s, no round has ended");
  Scene::Stall(job, 2, 125'000);
  EXPECT_HAS(scene.Page().body, "Rank 2 (node-2) has not come");
  job.mutable_groups(0)->mutable_failure()->set_message("rank 2 never came");
  EXPECT_HAS(scene.Page().body, ">failed<");

  job.set_state(v1::JobStatus::STATE_FORMING);
  job.set_waiting_for("rank 3");
  job.mutable_members()->RemoveLast();
  EXPECT_HAS(scene.Page().body, "Waiting for rank 3.");
  EXPECT_HAS(scene.Page().body, "1 not joined");
}

TEST(Page, KeepsEveryNameAsText) {
  const std::string name = "'\"><evil>&amp;{}";
  Scene scene;
  v1::JobStatus& job = scene.Start(name, 2);
  Scene::Stall(job, 1, 70'000);
  job.mutable_members(1)->set_host(name);
  job.mutable_members(1)->set_last_group(name);
  job.mutable_members(1)->set_last_sequence(1);
  job.add_unranked()->set_host(name);
  job.mutable_groups(0)->set_name(name);
  job.mutable_groups(0)->mutable_open_round()->set_tag(name);
  job.add_stacks()->set_frames(name);
  job.add_drained_hosts(name);
  job.mutable_straggler()->set_host(name);
  job.mutable_members(1)->add_work_us(1);
  v1::JobHistory& history = *scene.End(name + "2", name).mutable_history();
  history.mutable_cause()->set_host(name);
  history.add_epochs();
  history.add_epochs()->mutable_failure()->set_message(name);
  history.add_nonfinite()->set_origin_host(name);
  history.mutable_nonfinite(0)->mutable_origin()->add_ranks(1);
  history.mutable_nonfinite(0)->mutable_origin()->set_parameter(name);
  scene.Refuse(name, ErrorKind::kOrder, name);
  scene.Refuse(name + "\xff", ErrorKind::kJoin, name);
  scene.status.set_store_error(name);
  scene.Start("other", 1);
  std::vector<std::string> pages = {scene.Page().body, scene.Page({{"job", name}}).body,
                                    scene.Page({{"job", name}, {"q", name}}).body,
                                    scene.Page({{"job", name + "2"}}).body,
                                    scene.Page({{"job", name + "\xff"}}).body};
  EXPECT_HAS(pages[0], "href='?job=%27%22%3E%3Cevil%3E%26amp%3B%7B%7D'");
  scene.status.set_standby(true);
  scene.status.set_leader(name);
  pages.push_back(scene.Page().body);

  for (const std::string& page : pages) {
    const int whole = CountOf(page, "&#62;&#60;evil&#62;&#38;amp;{}");
    EXPECT_GT(whole, 0);
    EXPECT_EQ(CountOf(page, "evil"), whole + CountOf(page, "%3Cevil%3E")) << page;
    EXPECT_FALSE(Has(page, "'\"") || Has(page, "\xff")) << page;
  }
}

TEST(Page, OfALargeJobIsSmallAndPutsTheLateRankFirst) {
  Scene scene;
  Scene::Stall(scene.Start("run", 4096), 3001, 70'000);
  const std::string page = scene.Page().body;

  EXPECT_LT(page.size(), 64 << 10);
  EXPECT_LT(page.find(">node-3001<"), page.find(">node-0<"));
  EXPECT_HAS(page, "title='rank 3001: hung'");
  EXPECT_HAS(page, "4,095 waiting");
  EXPECT_HAS(page, "href='?job=run&#38;from=32#members'");
  EXPECT_HAS(scene.Page({{"job", "run"}, {"from", "4090"}}).body, ">node-4095<");
  EXPECT_EQ(CountOf(scene.Page({{"job", "run"}, {"q", " 77 "}}).body, ">node-"), 1);
  EXPECT_EQ(CountOf(scene.Page({{"job", "run"}, {"q", "NODE-409"}}).body, ">node-"), 7);
  for (const char* from : {"-1", "x", "99999999999999999999", "4096"}) {
    EXPECT_HAS(scene.Page({{"job", "run"}, {"from", from}}).body, "1 to 32 of 4,096");
  }
}

TEST(Page, OfManyJobsIsSmallAndPutsThoseInTroubleFirst) {
  Scene scene;
  for (int i = 0; i < 1000; ++i) scene.Start("job-" + std::to_string(i), 2);
  Scene::Stall(*scene.status.mutable_jobs(999), 1, 70'000);
  const std::string page = scene.Page().body;

  EXPECT_LT(page.size(), 64 << 10);
  EXPECT_LT(page.find(">job-999<"), page.find(">job-0<"));
  EXPECT_HAS(page, "1 to look at");
  EXPECT_EQ(CountOf(scene.Page({{"q", "job-55"}}).body, ">job-"), 11);
}

TEST(Page, KeepsTheErrorOfAJobThatEndedThroughManyRefusedJoins) {
  Scene scene;
  scene.Start("run", 2);
  scene.Refuse("run", ErrorKind::kLayout, "the layout is wrong");
  scene.Refuse("run", ErrorKind::kLayout, "the layout is wrong");
  scene.Send({Kind::kJobEnded, "run"});
  for (int i = 0; i < 100; ++i) scene.Refuse(std::to_string(i), ErrorKind::kJoin, "cannot join");
  const Response response = scene.Page({{"job", "run"}});

  EXPECT_EQ(response.status, 404);
  EXPECT_EQ(CountOf(response.body, "the layout is wrong"), 1);
  EXPECT_HAS(response.body, ">2 times<");
  EXPECT_FALSE(Has(response.body, "cannot join"));
}

TEST(Page, KeepsAnErrorThroughManyOfAnotherKind) {
  Scene scene;
  scene.Start("run", 2);
  scene.Refuse("run", ErrorKind::kLayout, "the layout is wrong");
  for (int i = 0; i < 100; ++i) {
    scene.Refuse("run", ErrorKind::kJoin, "cannot join: pid " + std::to_string(i));
    scene.Refuse("", ErrorKind::kAuth, "refused a call from port " + std::to_string(i));
  }
  const std::string page = scene.Page().body;

  EXPECT_HAS(page, "the layout is wrong");
  EXPECT_HAS(page, "pid 99");
  EXPECT_HAS(page, "port 99");
}

TEST(Page, ForOneJobsTokenIsTheSameWhateverOtherJobsDo) {
  Scene scene;
  scene.filter = [](std::string_view job) { return job == "run"; };
  scene.Start("run", 2);
  scene.status.set_store_error("the disk is full");
  const std::string index = scene.Page().body;
  const std::string other = scene.Page({{"job", "other"}}).body;
  const std::string ended = scene.Page({{"job", "gone"}}).body;
  const std::string all_ended = scene.Page({{"ended", "1"}}).body;
  scene.End("gone", "calls differ");
  scene.Start("other", 2);
  scene.Refuse("other", ErrorKind::kOrder, "calls differ");
  scene.Refuse("a third", ErrorKind::kJoin, "cannot join");
  scene.status.set_store_error("the record of other is too large");

  EXPECT_EQ(scene.Page().body, index);
  EXPECT_EQ(scene.Page({{"job", "other"}}).body, other);
  EXPECT_EQ(scene.Page({{"job", "gone"}}).body, ended);
  EXPECT_EQ(scene.Page({{"ended", "1"}}).body, all_ended);
}

TEST(Page, OfAStandbyNamesTheLeader) {
  Scene scene;
  scene.status.set_standby(true);
  EXPECT_HAS(scene.Page().body, "knows of no leader");
  scene.status.set_leader("node-a:7000");
  EXPECT_HAS(scene.Page({{"job", "run"}}).body, ">node-a:7000<");
}

}  // namespace
}  // namespace gradcoord::observe
