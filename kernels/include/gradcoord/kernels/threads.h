#pragma once

#include <filesystem>
#include <optional>

namespace gradcoord::kernels {

// This process's share of the cores, at least 1, so that workers do not oversubscribe a machine.
// `ranks_on_machine` counts the job's ranks that run on the same cores, and `ranks_on_host` those
// of them in the same container. Both include the caller.
int ThreadShare(int ranks_on_machine, int ranks_on_host);

// What a process may use.
struct CpuLimits {
  int cores = 1;                // In its affinity mask.
  std::optional<double> quota;  // Its container's CPU time, in cores.
};

// max(1, min(cores / ranks_on_machine, quota / ranks_on_host)), rounded down.
int ThreadShare(const CpuLimits& limits, int ranks_on_machine, int ranks_on_host);

// The tightest CPU quota, in cores, of this process's cgroup (v1 or v2) and its ancestors. Nothing
// if there is none or it cannot be read. /proc and the cgroup mounts are looked up under `root`.
std::optional<double> CgroupCpuQuota(const std::filesystem::path& root = "/");

}  // namespace gradcoord::kernels
