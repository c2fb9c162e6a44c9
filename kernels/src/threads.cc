#include "gradcoord/kernels/threads.h"

#include <sched.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <fstream>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_split.h"

namespace gradcoord::kernels {
namespace {

namespace fs = std::filesystem;

enum class Cgroup { kV1, kV2 };

int AffinityCores() {
  std::array<cpu_set_t, 16> mask{};  // One set alone fails on a machine with over 1,024 CPUs.
  if (sched_getaffinity(0, sizeof(mask), mask.data()) == 0) {
    return CPU_COUNT_S(sizeof(mask), mask.data());
  }
  return static_cast<int>(std::thread::hardware_concurrency());
}

bool ListsCpu(const std::string& commas) {
  return ("," + commas + ",").find(",cpu,") != std::string::npos;
}

// mountinfo writes spaces and backslashes in a path as \ and three octal digits.
std::string Unescape(const std::string& field) {
  std::string path;
  return absl::CUnescape(field, &path) ? path : field;
}

// The process's place in the hierarchy, from lines of "id:controllers:path".
std::optional<fs::path> OwnCgroup(const fs::path& root, Cgroup version) {
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() < 3) continue;
    if (version == Cgroup::kV2 ? fields[1].empty() : ListsCpu(fields[1])) return fields[2];
  }
  return std::nullopt;
}

// No limit is spelled "max" in v2 and -1 in v1.
std::optional<double> QuotaIn(const fs::path& folder, Cgroup version) {
  int64_t quota_us = 0;
  int64_t period_us = 0;
  if (version == Cgroup::kV2) {
    std::ifstream(folder / "cpu.max") >> quota_us >> period_us;
  } else {
    std::ifstream(folder / "cpu.cfs_quota_us") >> quota_us;
    std::ifstream(folder / "cpu.cfs_period_us") >> period_us;
  }
  if (quota_us <= 0 || period_us <= 0) return std::nullopt;
  return static_cast<double>(quota_us) / static_cast<double>(period_us);
}

void Tighten(std::optional<double>& tightest, std::optional<double> quota) {
  if (quota && (!tightest || *quota < *tightest)) tightest = quota;
}

}  // namespace

std::optional<double> CgroupCpuQuota(const fs::path& root) {
  std::optional<double> tightest;
  std::ifstream mounts(root / "proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    // id parent device subtree mount-point options... - type source options
    std::istringstream fields(line);
    std::string skipped, subtree, mount_point, type, options;
    fields >> skipped >> skipped >> skipped >> subtree >> mount_point;
    while (fields && skipped != "-") fields >> skipped;
    fields >> type >> skipped >> options;
    if (type != "cgroup2" && !(type == "cgroup" && ListsCpu(options))) continue;
    const Cgroup version = type == "cgroup2" ? Cgroup::kV2 : Cgroup::kV1;

    const std::optional<fs::path> own = OwnCgroup(root, version);
    if (!own) continue;
    const fs::path below = own->lexically_relative(Unescape(subtree));
    if (below.empty() || *below.begin() == "..") continue;  // Some other cgroup's mount.
    fs::path folder = root / fs::path(Unescape(mount_point)).relative_path();
    Tighten(tightest, QuotaIn(folder, version));
    for (const fs::path& name : below) Tighten(tightest, QuotaIn(folder /= name, version));
  }
  return tightest;
}

int ThreadShare(const CpuLimits& limits, int ranks_on_machine, int ranks_on_host) {
  int share = limits.cores / std::max(ranks_on_machine, 1);
  if (limits.quota) {
    share = static_cast<int>(std::min<double>(share, *limits.quota / std::max(ranks_on_host, 1)));
  }
  return std::max(share, 1);
}

int ThreadShare(int ranks_on_machine, int ranks_on_host) {
  return ThreadShare({AffinityCores(), CgroupCpuQuota()}, ranks_on_machine, ranks_on_host);
}

}  // namespace gradcoord::kernels
