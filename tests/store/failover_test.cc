// Real servers and workers in this process, on a store that fails.

#include <gtest/gtest.h>

#include <atomic>
#include <future>
#include <thread>

#include "faulty_store.h"
#include "gradcoord/server/observer.h"
#include "gradcoord/server/server.h"
#include "gradcoord/v1/status.pb.h"
#include "gradcoord/worker/job.h"

namespace gradcoord::server {
namespace {

using std::chrono::milliseconds;
using Role = Observer::Role;

bool Eventually(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(1);
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(milliseconds(5));
  }
  return true;
}

struct Watcher : Observer {
  void OnEvents(std::span<const Event> events) override {
    for (const Event& event : events) refusals += event.kind == Event::Kind::kRefusal ? 1 : 0;
  }
  void OnRole(Role now, uint64_t /*term*/) override { role = now; }
  void OnStoreWrite(bool ok, Time /*duration*/) override { writes += ok ? 1 : 0; }

  std::atomic<Role> role = Role::kStandby;
  std::atomic<int> writes = 0;
  std::atomic<int> refusals = 0;
};

struct Node {
  explicit Node(const std::shared_ptr<Shelf>& shelf)
      : store(std::make_shared<FaultyStore>(shelf)) {}

  absl::Status Start(const std::string& token = "") {
    constexpr std::chrono::minutes kLong(10);
    const auto on_fatal = [this](const absl::Status& status) { fatal.set_value(status); };
    auto started = Server::Start("127.0.0.1:0", {.grace = kLong, .silence_timeout = kLong},
                                 {.token = token,
                                  .log = false,
                                  .store = store,
                                  .lease_duration = milliseconds(500),
                                  .on_fatal = on_fatal,
                                  .observer = watcher,
                                  .threads = 2,
                                  .workers_per_thread = 1});
    if (!started.ok()) return started.status();
    server = *std::move(started);
    return absl::OkStatus();
  }

  bool Becomes(Role role) const {
    return Eventually([&] { return watcher->role == role; });
  }
  v1::StatusReply Status() const { return server->Status({}).value(); }

  std::shared_ptr<FaultyStore> store;
  std::shared_ptr<Watcher> watcher = std::make_shared<Watcher>();
  std::promise<absl::Status> fatal;
  std::unique_ptr<Server> server;
};

class Failover : public testing::Test {
 protected:
  static void ExpectWorks(Job& job) {
    const std::vector<double> values = {7};
    const auto sum = job.AllReduce(values, Reduction::kSum);
    ASSERT_TRUE(sum.ok()) << Describe(sum.status());
    EXPECT_EQ(*sum, values);
    EXPECT_EQ(job.epoch(), 1);
  }

  const absl::Status down_ = absl::UnavailableError("the shelf is down");
  std::shared_ptr<Shelf> shelf_ = std::make_shared<Shelf>();
  Node a_{shelf_};
  Node b_{shelf_};
};

TEST_F(Failover, OutageStopsNewEpochsButNotRounds) {
  ASSERT_TRUE(a_.Start().ok());
  Job job = Connect({.address = a_.server->address()}).value();
  EXPECT_GT(a_.watcher->writes, 0);

  a_.store->FailEveryCall(down_);
  ASSERT_TRUE(a_.Becomes(Role::kLeaderWithoutLease));
  ExpectWorks(job);
  EXPECT_TRUE(Eventually([&] { return a_.Status().store_error() == "the shelf is down"; }));
  auto late = std::async(std::launch::async,
                         [&] { return Connect({.address = a_.server->address(), .job = "late"}); });
  EXPECT_TRUE(Eventually([&] { return a_.Status().jobs_size() == 2; }));
  EXPECT_EQ(a_.Status().jobs(1).name(), "late");
  EXPECT_EQ(a_.Status().jobs(1).state(), v1::JobStatus::STATE_FORMING);
  EXPECT_EQ(a_.Status().jobs(1).waiting_for(),
            "its coordinator to renew its lease: the shelf is down");

  a_.store->Mend();
  EXPECT_TRUE(late.get().ok());
  ExpectWorks(job);
  EXPECT_EQ(a_.Status().leadership().term(), 1);
  EXPECT_TRUE(Eventually([&] { return a_.Status().store_error().empty(); }));
}

TEST_F(Failover, LeaderThatWasCutOffSendsItsWorkersToItsSuccessor) {
  ASSERT_TRUE(a_.Start().ok());
  Job job = Connect({.address = a_.server->address()}).value();
  a_.store->FailEveryCall(down_);
  ASSERT_TRUE(b_.Start().ok());
  ASSERT_TRUE(b_.Becomes(Role::kLeader));
  ExpectWorks(job);  // Still with the old leader, and the new one must learn of this round.

  a_.store->Mend();
  ASSERT_TRUE(a_.Becomes(Role::kStandby));
  a_.store->FailEveryCall(down_);  // So that it cannot lead again, however busy the machine is.
  ExpectWorks(job);
  EXPECT_TRUE(a_.Status().standby());
  EXPECT_EQ(a_.Status().leader(), b_.server->address());
  EXPECT_EQ(a_.Status().jobs_size(), 0);
  EXPECT_EQ(b_.Status().jobs(0).groups(0).rounds(), 2);
}

TEST_F(Failover, ServerStartsDuringAnOutageAndLeadsAfterIt) {
  a_.store->FailEveryCall(down_);
  ASSERT_TRUE(a_.Start().ok());
  EXPECT_TRUE(a_.Status().standby());
  EXPECT_EQ(a_.Status().store_error(), "the shelf is down");
  a_.store->Mend();
  Job job = Connect({.address = a_.server->address()}).value();
  ExpectWorks(job);
}

TEST_F(Failover, RecordThatMakesNoSenseIsSetAsideAndItsNameIsFree) {
  shelf_->jobs["run"] = {"run", 0, "\xff\xff", "old"};
  ASSERT_TRUE(a_.Start().ok());
  Job job = Connect({.address = a_.server->address(), .job = "run"}).value();
  ExpectWorks(job);
  const std::lock_guard lock(shelf_->mutex);
  EXPECT_EQ(shelf_->aside["run"].record, "\xff\xff");
}

TEST_F(Failover, LiveJobIsServedWhileAnotherCannotBeTakenOver) {
  ASSERT_TRUE(a_.Start().ok());
  const std::string first = a_.server->address();
  Job idle = Connect({.address = first, .job = "idle", .min_workers = 1, .max_workers = 1}).value();
  idle.RequestLeave();
  idle.Close();
  {
    const std::lock_guard lock(shelf_->mutex);
    shelf_->stuck = {"idle"};
  }
  ASSERT_TRUE(b_.Start().ok());
  Job live = Connect({.address = first + "," + b_.server->address(), .job = "live"}).value();
  a_.server.reset();
  ExpectWorks(live);
  ASSERT_EQ(b_.Status().jobs_size(), 1);
  {
    const std::lock_guard lock(shelf_->mutex);
    shelf_->stuck.clear();
  }
  EXPECT_TRUE(Eventually([&] { return b_.Status().jobs_size() == 2; }));
}

TEST_F(Failover, CorruptionEndsAStandbyButNotALeader) {
  ASSERT_TRUE(a_.Start().ok());
  Job job = Connect({.address = a_.server->address()}).value();
  b_.store->FailEveryCall(down_);
  ASSERT_TRUE(b_.Start().ok());
  const absl::Status corrupt = absl::DataLossError("the shelf is corrupt");
  for (Node* node : {&a_, &b_}) node->store->FailEveryCall(corrupt);
  EXPECT_EQ(b_.fatal.get_future().get(), corrupt);
  EXPECT_TRUE(Eventually([&] { return a_.Status().store_error() == "the shelf is corrupt"; }));
  ExpectWorks(job);
  a_.store->Mend();
}

TEST_F(Failover, CallThatIsTurnedAwayAtTheDoorIsCounted) {
  ASSERT_TRUE(a_.Start("the-right-one").ok());
  EXPECT_FALSE(Connect({.address = a_.server->address(), .token = "a-wrong-one"}).ok());
  EXPECT_EQ(a_.watcher->refusals, 1);
}

}  // namespace
}  // namespace gradcoord::server
