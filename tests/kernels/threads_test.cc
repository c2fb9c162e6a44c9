#include "gradcoord/kernels/threads.h"

#include <gtest/gtest.h>
#include <sched.h>

#include <cstdlib>
#include <fstream>
#include <string>
#include <thread>

namespace gradcoord::kernels {
namespace {

TEST(ThreadShare, WithoutAQuotaDividesTheCoresAndRoundsDown) {
  EXPECT_EQ(ThreadShare({64}, 8, 1), 8);
  EXPECT_EQ(ThreadShare({7}, 2, 2), 3);
}

TEST(ThreadShare, WithAQuotaTakesTheSmallerShare) {
  EXPECT_EQ(ThreadShare({64, 4.0}, 8, 1), 4);
  EXPECT_EQ(ThreadShare({64, 7.5}, 2, 2), 3);
  EXPECT_EQ(ThreadShare({64, 32.0}, 8, 2), 8);
  EXPECT_EQ(ThreadShare({8, 1e15}, 1, 1), 8);
}

TEST(ThreadShare, WithLessThanACoreEachIsOne) {
  EXPECT_EQ(ThreadShare({2}, 4, 4), 1);
  EXPECT_EQ(ThreadShare({64, 0.25}, 1, 1), 1);
  EXPECT_EQ(ThreadShare({0}, 1, 1), 1);
}

TEST(ThreadShare, WithNoRanksCountsTheCaller) { EXPECT_EQ(ThreadShare({6, 4.0}, 0, -1), 4); }

TEST(ThreadShare, WhenPinnedToOneCoreIsOne) {
  std::thread([] {
    cpu_set_t mask;
    CPU_ZERO(&mask);
    CPU_SET(sched_getcpu(), &mask);
    ASSERT_EQ(sched_setaffinity(0, sizeof(mask), &mask), 0);
    EXPECT_EQ(ThreadShare(1, 1), 1);
  }).join();
}

TEST(ThreadShare, AloneOnThisMachineIsItsAffinityMaskWithinItsQuota) {
  cpu_set_t mask;
  ASSERT_EQ(sched_getaffinity(0, sizeof(mask), &mask), 0);
  EXPECT_EQ(ThreadShare(1, 1), ThreadShare({CPU_COUNT(&mask), CgroupCpuQuota()}, 1, 1));
}

class CgroupQuota : public testing::Test {
 protected:
  void SetUp() override { ASSERT_NE(mkdtemp(root_.data()), nullptr); }
  void TearDown() override { std::filesystem::remove_all(root_); }

  void Write(const std::string& name, const std::string& text) const {
    const std::filesystem::path path = root_ + name;
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text;
  }

  void MountV2(const std::string& own) const {
    Write("/proc/self/cgroup", "0::" + own + "\n");
    Write("/proc/self/mountinfo",
          "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
          "30 22 0:26 / /sys/fs/cgroup rw,nosuid shared:4 master:1 - cgroup2 cgroup2 rw\n");
  }

  std::optional<double> Quota() const { return CgroupCpuQuota(root_); }

 private:
  std::string root_ = testing::TempDir() + "cgroup-XXXXXX";
};

TEST_F(CgroupQuota, WithNoFilesIsNothing) { EXPECT_EQ(Quota(), std::nullopt); }

TEST_F(CgroupQuota, InAV2ContainerIsQuotaOverPeriod) {
  MountV2("/");
  Write("/sys/fs/cgroup/cpu.max", "250000 100000\n");
  EXPECT_EQ(Quota(), 2.5);
}

TEST_F(CgroupQuota, InNestedV2GroupsIsTheTightestAncestors) {
  MountV2("/pods/a:b/main");
  Write("/sys/fs/cgroup/pods/cpu.max", "800000 100000\n");
  Write("/sys/fs/cgroup/pods/a:b/cpu.max", "150000 50000\n");
  Write("/sys/fs/cgroup/pods/a:b/main/cpu.max", "max 100000\n");
  Write("/sys/fs/cgroup/pods/other/cpu.max", "1000 100000\n");
  EXPECT_EQ(Quota(), 3);
}

TEST_F(CgroupQuota, WhenUnlimitedOrGarbledIsNothing) {
  MountV2("/");
  for (const char* text : {"max 100000\n", "", "100000\n", "100000 0\n", "-1 100000\n", "x y"}) {
    Write("/sys/fs/cgroup/cpu.max", text);
    EXPECT_EQ(Quota(), std::nullopt) << text;
  }
}

TEST_F(CgroupQuota, OutsideTheMountedSubtreeIsNothing) {
  MountV2("/../elsewhere");
  Write("/sys/fs/cgroup/cpu.max", "100000 100000\n");
  EXPECT_EQ(Quota(), std::nullopt);
}

TEST_F(CgroupQuota, InAV1ContainerComesFromTheCpuControllersMount) {
  Write("/proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/my app\n0::/\n");
  Write("/proc/self/mountinfo",
        "31 30 0:27 / /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset\n"
        "cut short\n"
        "32 30 0:28 /docker/my\\040app /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup "
        "rw,cpu,cpuacct\n"
        "33 30 0:29 / /sys/fs/cgroup/unified ro - cgroup2 cgroup2 rw\n");
  Write("/sys/fs/cgroup/cpuset/cpu.cfs_quota_us", "1000\n");
  Write("/sys/fs/cgroup/cpuset/cpu.cfs_period_us", "100000\n");
  Write("/sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "400000\n");
  Write("/sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(Quota(), 4);
  Write("/sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(Quota(), std::nullopt);
}

}  // namespace
}  // namespace gradcoord::kernels
