#include "gradcoord/client/job_name.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <map>

namespace gradcoord {
namespace {

using Variables = std::map<std::string, std::string>;

std::string NameOf(JobOptions options, const Variables& variables = {},
                   const std::vector<std::string>& command = {"train.py", "--lr", "1"}) {
  clearenv();
  for (const auto& [name, value] : variables) setenv(name.c_str(), value.c_str(), 1);
  options.command = command;
  return JobName(options);
}

const JobOptions kFixed = {.address = "127.0.0.1:1", .world_size = 2};
const JobOptions kPool = {.address = "127.0.0.1:1", .min_workers = 1, .max_workers = 2};

TEST(JobName, IsTheGivenOneOrDefaultOnACoordinatorOfItsOwn) {
  EXPECT_EQ(NameOf({.job = "own"}, {{"GRADCOORD_JOB", "outer"}}), "own");
  EXPECT_EQ(NameOf(kPool, {{"GRADCOORD_JOB", "outer"}}), "outer");
  EXPECT_EQ(NameOf({.world_size = 2}), "default");
  EXPECT_NE(NewJobName({}), NewJobName({}));
}

TEST(JobName, IsEqualForTheRanksOfALaunchAndDiffersBetweenLaunches) {
  struct Launch {
    const char* rank;
    const char* id;
    Variables more;
  };
  for (const Launch& launch : std::vector<Launch>{
           {"RANK", "MASTER_PORT", {{"MASTER_ADDR", "node0"}, {"TORCHELASTIC_RUN_ID", "none"}}},
           {"RANK", "MASTER_ADDR", {{"MASTER_PORT", "29500"}}},
           {"RANK", "TORCHELASTIC_RUN_ID", {{"SLURM_JOB_ID", "7"}}},
           {"OMPI_COMM_WORLD_RANK", "PMIX_NAMESPACE", {}},
           {"OMPI_COMM_WORLD_RANK", "OMPI_MCA_ess_base_jobid", {}},
           {"PMI_RANK", "PMI_JOBID", {}},
           {"SLURM_PROCID", "SLURM_JOB_ID", {{"SLURM_STEP_ID", "0"}}},
           {"SLURM_PROCID", "SLURM_STEP_ID", {{"SLURM_JOB_ID", "7"}}}}) {
    const auto with = [&](const char* rank, const char* id) {
      Variables variables = launch.more;
      variables.insert({{launch.rank, rank}, {launch.id, id}});
      return variables;
    };
    EXPECT_EQ(NameOf(kFixed, with("0", "5")), NameOf(kFixed, with("1", "5"), {"other.py"}));
    EXPECT_EQ(NameOf(kPool, with("0", "5")), NameOf(kPool, with("1", "5")));
    for (const JobOptions& options : {kFixed, kPool}) {
      EXPECT_NE(NameOf(options, with("0", "5")), NameOf(options, with("1", "6"))) << launch.id;
    }
  }
}

TEST(JobName, IsThatOfAPodsWorkload) {
  const auto pod = [](const char* host) {
    return Variables{{"JOB_COMPLETION_INDEX", "0"}, {"HOSTNAME", host}};
  };
  for (const JobOptions& options : {kFixed, kPool}) {
    EXPECT_EQ(NameOf(options, pod("run-a-0")), NameOf(options, pod("run-a-11")));
    EXPECT_EQ(NameOf(options, pod("run-a-x7k2p")), NameOf(options, pod("run-a-bq9zd")));
    EXPECT_NE(NameOf(options, pod("run-a-0")), NameOf(options, pod("run-b-1")));
  }
}

TEST(JobName, WithNoLauncherComesFromTheFolderAndTheCommand) {
  EXPECT_TRUE(NameOf(kPool).starts_with("train.py-"));
  EXPECT_EQ(NameOf(kPool),
            NameOf(kPool, {}, {"./train.py", "--lr", "1", "--address", kPool.address}));
  EXPECT_NE(NameOf(kPool), NameOf(kPool, {}, {"train.py", "--lr", "2"}));
  EXPECT_NE(NameOf(kPool), NameOf(kPool, {{"SLURM_JOB_ID", "7"}}));
  EXPECT_EQ(NameOf(kFixed),
            NameOf(kFixed, {}, {"train.py", "1", "--rank", "1", "--lr", "1", "--device=cuda:1"}));
  EXPECT_NE(NameOf(kFixed), NameOf(kFixed, {}, {"train.py", "--lr", "0"}));
  const Variables exported = {{"GRADCOORD_RANK", "0"}, {"MASTER_PORT", "29500"}};
  EXPECT_NE(NameOf(kFixed, exported), NameOf(kFixed, exported, {"other.py"}));
  EXPECT_NE(NameOf(kFixed), NameOf(kFixed, {}, {"other/train.py", "--lr", "1"}));

  const std::filesystem::path folder = std::filesystem::current_path();
  const std::string here = NameOf(kPool, {}, {"/train.py"});
  std::filesystem::current_path("/proc");
  EXPECT_NE(NameOf(kPool, {}, {"/train.py"}), here);
  std::filesystem::current_path(folder);
}

}  // namespace
}  // namespace gradcoord
