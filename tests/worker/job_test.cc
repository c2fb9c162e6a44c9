#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <cstdlib>
#include <future>
#include <limits>
#include <map>
#include <thread>

#include "gradcoord/client/fetch_status.h"
#include "gradcoord/core/limits.h"
#include "gradcoord/kernels/threads.h"
#include "worker/cluster.h"

namespace gradcoord::test {
namespace {

using namespace std::chrono_literals;
using Values = std::vector<double>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Sets variables for one test, with the launchers' own cleared.
class Environment {
 public:
  explicit Environment(std::map<std::string, std::string> variables) : set_(std::move(variables)) {
    for (const char* name :
         {"GRADCOORD_ADDRESS", "GRADCOORD_JOB", "GRADCOORD_RANK", "GRADCOORD_WORLD_SIZE", "RANK",
          "WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "SLURM_PROCID",
          "SLURM_NTASKS", "GRADCOORD_THREADS"}) {
      unsetenv(name);
    }
    for (const auto& [name, value] : set_) setenv(name.c_str(), value.c_str(), 1);
  }
  ~Environment() {
    for (const auto& [name, value] : set_) unsetenv(name.c_str());
  }

 private:
  std::map<std::string, std::string> set_;
};

TEST(AllReduce, SumThatCancelsInFloat64IsExact) {
  Cluster().Run(3, [](Job& job) {
    const Values own = {Values{1e308, 1, -1e308}[job.rank()],
                        Values{1e308, 1e308, -1e308}[job.rank()]};
    EXPECT_EQ(Must(job.AllReduce(own, Reduction::kSum, "eval")), (Values{1, 1e308}));
  });
}

TEST(AllReduce, MaxAndMinWorkElementByElement) {
  Cluster().Run(3, [](Job& job) {
    const Values own = {1.0 * job.rank(), -2.0 - job.rank()};
    EXPECT_EQ(Must(job.AllReduce(own, Reduction::kMax)), (Values{2, -2}));
    EXPECT_EQ(Must(job.AllReduce(own, Reduction::kMin)), (Values{0, -4}));
    EXPECT_EQ(Must(job.AllReduce({}, Reduction::kSum)), Values{});
  });
}

TEST(AllReduce, NanAndInfinityPropagate) {
  Cluster().Run(2, [](Job& job) {
    const Values own =
        job.rank() == 0 ? Values{1, kInfinity, kInfinity} : Values{NAN, 1, -kInfinity};
    const Values sum = Must(job.AllReduce(own, Reduction::kSum));
    EXPECT_TRUE(std::isnan(sum[0]) && sum[1] == kInfinity && std::isnan(sum[2]));
    EXPECT_TRUE(std::isnan(Must(job.AllReduce(own, Reduction::kMax))[0]));
    EXPECT_TRUE(std::isnan(Must(job.AllReduce(own, Reduction::kMin))[0]));
  });
}

TEST(AllReduce, TooManyValuesOrABadTagOnOneRankFailsAllAndTheJobGoesOn) {
  Cluster().Run(2, [](Job& job) {
    const Values own(job.rank() == 1 ? limits::kValuesPerRank + 1 : 1);
    const absl::Status status = job.AllReduce(own, Reduction::kSum).status();
    EXPECT_TRUE(Fails(status, ErrorKind::kArgument, {"4097 values", "4096"}));
    EXPECT_EQ(Blamed(status), std::vector{1});
    EXPECT_TRUE(Fails(job.Barrier(job.rank() == 0 ? "\xff" : ""), ErrorKind::kArgument, {"UTF-8"}));
    EXPECT_TRUE(IsOk(job.Barrier()));
  });
}

TEST(AllGather, GivesOneListForEachMemberByRank) {
  Cluster().Run(4, [](Job& job) {
    Group half =
        Must(job.OpenGroup(job.rank() % 2 == 0 ? "even" : "odd", {job.rank(), job.rank() ^ 2}));
    EXPECT_EQ(half.rank(), job.rank() / 2);
    EXPECT_EQ(half.world_size(), 2);
    const double first = job.rank() % 2;
    EXPECT_EQ(Must(half.AllGather(Values{1.0 * job.rank(), 7})),
              (std::vector<Values>{{first, 7}, {first + 2, 7}}));
  });
}

TEST(OpenGroup, AgainWithTheSameRanksContinuesItsOrder) {
  Cluster().Run(2, [](Job& job) {
    Group group = Must(job.OpenGroup("pair", {0, 1}));
    EXPECT_TRUE(IsOk(group.Barrier()));
    if (job.rank() == 0) group = Must(job.OpenGroup("pair", {1, 0}));
    EXPECT_TRUE(IsOk(group.Barrier()));
    EXPECT_TRUE(Fails(job.OpenGroup("pair", {job.rank()}).status(), ErrorKind::kArgument,
                      {"already open"}));
    EXPECT_TRUE(
        Fails(job.OpenGroup("g", {1 - job.rank()}).status(), ErrorKind::kArgument, {"not among"}));
    EXPECT_TRUE(Fails(job.OpenGroup("g", {0, 1, 2}).status(), ErrorKind::kArgument, {"rank 2"}));
  });
}

TEST(Keys, GetWaitsForAnotherRanksSetAndEndsWithTheEpoch) {
  Cluster().Run(2, [](Job& job) {
    const std::string value("a\0\xff", 3);
    if (job.rank() == 1) {
      EXPECT_TRUE(IsOk(job.SetKey("k", value)));
      EXPECT_TRUE(Fails(job.SetKey("k", "b"), ErrorKind::kArgument, {"already set"}));
    }
    EXPECT_EQ(Must(job.GetKey("k", 60s)), value);
    EXPECT_EQ(Must(job.GetKey("k", 0s)), value);
    EXPECT_TRUE(IsOk(job.Barrier()));
    EXPECT_TRUE(IsOk(job.Rejoin()));
    EXPECT_EQ(job.epoch(), 2U);
    EXPECT_TRUE(Fails(job.GetKey("k", 10ms).status(), ErrorKind::kUnavailable, {"\"k\""}));
    EXPECT_TRUE(IsOk(job.Barrier()));
  });
}

TEST(Keys, APeersAbortEndsAWaitThatBeganBeforeOrAfterIt) {
  Cluster().Run(2, [](Job& job) {
    for (int i = 0; i < 2 && job.rank() == 0; ++i) {
      EXPECT_TRUE(
          Fails(job.GetKey("k", 60s).status(), ErrorKind::kArgument, {"rank 1", "no network"}));
    }
    const absl::Status status = job.Abort(job.rank() == 0 ? "no key" : "no network");
    EXPECT_EQ(Blamed(status), std::vector{1});
    EXPECT_TRUE(IsOk(job.Barrier()));
  });
}

TEST(Rejoin, EndsGroupsAndLayouts) {
  Cluster().Run(1, [](Job& job) {
    Group group = Must(job.OpenGroup("g", {0}));
    Layout layout = Must(job.Declare({}));
    ASSERT_TRUE(IsOk(job.Rejoin()));
    EXPECT_TRUE(Fails(group.Barrier(), ErrorKind::kMembershipChanged, {"epoch 1", "epoch 2"}));
    EXPECT_TRUE(Fails(layout.Measure({}).status(), ErrorKind::kMembershipChanged, {"epoch 1"}));
    EXPECT_TRUE(IsOk(Must(job.OpenGroup("g", {0})).Barrier()));
  });
}

TEST(Jobs, ManyAtOnceInOneProcessDoNotMix) {
  Cluster cluster;
  std::vector<std::jthread> jobs;
  jobs.reserve(8);
  for (int index = 0; index < 8; ++index) {
    jobs.emplace_back([index, options = cluster.NewJob(2)] {
      Cluster::Run(options, [&](Job& job) {
        for (int round = 0; round < 50; ++round) {
          const double own = index * 1000 + round;
          EXPECT_EQ(Must(job.AllReduce({&own, 1}, Reduction::kSum)), Values{2 * own});
        }
      });
    });
  }
}

TEST(Job, CallsFromSeveralThreadsTakeTurns) {
  Cluster().Run(2, [](Job& job) {
    const auto calls = [&] {
      for (int i = 0; i < 50; ++i) {
        EXPECT_EQ(Must(job.AllReduce(Values{1}, Reduction::kSum)), Values{2});
      }
    };
    const std::jthread other(calls);
    calls();
  });
}

TEST(Close, FromAnotherThreadEndsACallThatWaits) {
  Cluster cluster;
  const JobOptions options = cluster.NewJob(2);
  std::promise<void> closed;
  Cluster::Run(options, [&](Job& job) {
    if (job.rank() == 1) return closed.get_future().wait();
    auto barrier = std::async(std::launch::async, [&] { return job.Barrier(); });
    while (!Must(client::FetchStatus(options)).jobs(0).groups(0).has_open_round()) {
      std::this_thread::yield();
    }
    job.Close();
    EXPECT_TRUE(Fails(barrier.get(), ErrorKind::kUnavailable, {"closed"}));
    EXPECT_TRUE(Fails(job.Barrier(), ErrorKind::kUnavailable, {"closed"}));
    closed.set_value();
  });
}

TEST(Job, InAForkedChildRefusesCallsAndLeavesTheParentAMember) {
  Cluster cluster;
  std::optional<Job> job = Must(Connect(cluster.NewJob(1)));
  const pid_t child = fork();
  if (child == 0) {
    const bool refused = Fails(job->Barrier(), ErrorKind::kUnavailable, {"forked"});
    job.reset();
    _exit(refused ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
  EXPECT_TRUE(IsOk(job->Barrier()));
}

TEST(Threads, RanksOnOneMachineShareItsCores) {
  const Environment environment({});
  Cluster cluster;
  cluster.Run(1, [](Job& job) { EXPECT_EQ(job.threads(), kernels::ThreadShare(1, 1)); });
  cluster.Run(2, [](Job& job) {
    EXPECT_EQ(job.threads(), std::max(1, kernels::ThreadShare(1, 1) / 2));
    EXPECT_EQ(job.local_address(), "127.0.0.1");
  });
}

TEST(Threads, TheVariableOverridesTheShare) {
  const Environment environment(std::map<std::string, std::string>{{"GRADCOORD_THREADS", " 7 "}});
  Cluster().Run(1, [](Job& job) { EXPECT_EQ(job.threads(), 7); });
}

TEST(Connect, BadOptionsAreRefusedBeforeAnyWait) {
  const auto error = [](const JobOptions& options) { return Connect(options).status(); };
  EXPECT_TRUE(Fails(error({.address = "nowhere"}), ErrorKind::kJoin, {"\"nowhere\"", "HOST:PORT"}));
  EXPECT_TRUE(Fails(error({.address = "127.0.0.1:0"}), ErrorKind::kJoin, {"port 0"}));
  const Cluster cluster;
  EXPECT_TRUE(Fails(error({cluster.address(), "\xff"}), ErrorKind::kJoin, {"job name"}));
  EXPECT_TRUE(
      Fails(error({cluster.address(), "j", 4, 4}), ErrorKind::kJoin, {"rank 4", "world_size=4"}));
  EXPECT_TRUE(Fails(error({cluster.address(), "j", 0, 0}), ErrorKind::kJoin, {"world_size is 0"}));
}

TEST(OptionsFromEnvironment, TakesRankAndSizeFromTheInnermostLauncher) {
  const Environment environment({{"GRADCOORD_ADDRESS", " 127.0.0.1:1\r\n"},
                                 {"GRADCOORD_JOB", "run1"},
                                 {"RANK", "2 "},
                                 {"WORLD_SIZE", "8"},
                                 {"SLURM_PROCID", "0"},
                                 {"SLURM_NTASKS", "1"}});
  const JobOptions options = Must(OptionsFromEnvironment());
  EXPECT_EQ(options.address, "127.0.0.1:1");
  EXPECT_EQ(options.job, "run1");
  EXPECT_EQ(options.rank, 2);
  EXPECT_EQ(options.world_size, 8);
}

TEST(OptionsFromEnvironment, NeverMixesTwoLaunchersAndNamesABadVariable) {
  {
    const Environment environment({{"RANK", "1"}, {"SLURM_PROCID", "1"}, {"SLURM_NTASKS", "2"}});
    EXPECT_TRUE(Fails(OptionsFromEnvironment().status(), ErrorKind::kJoin, {"WORLD_SIZE is not"}));
  }
  const Environment environment({{"OMPI_COMM_WORLD_RANK", "one"}, {"OMPI_COMM_WORLD_SIZE", "2"}});
  EXPECT_TRUE(Fails(OptionsFromEnvironment().status(), ErrorKind::kJoin,
                    {"OMPI_COMM_WORLD_RANK", "\"one\""}));
}

}  // namespace
}  // namespace gradcoord::test
