#include "identity.h"

#include <sched.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <functional>
#include <random>
#include <string_view>

#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"

namespace gradcoord::client {
namespace {

std::string HostName() {
  std::array<char, 256> name{};
  if (gethostname(name.data(), name.size() - 1) != 0 || name[0] == '\0') return "unknown";
  return Printable(name.data(), limits::kNameBytes);
}

// Containers on one machine share its boot id. Ranks pinned to different cores do not compete.
std::string MachineName() {
  std::string boot;
  std::getline(std::ifstream("/proc/sys/kernel/random/boot_id"), boot);
  cpu_set_t cores{};
  sched_getaffinity(0, sizeof cores, &cores);
  const size_t mask =
      std::hash<std::string_view>()({reinterpret_cast<const char*>(&cores), sizeof cores});
  return Printable(boot.empty() ? HostName() : boot, 128) + "/" + std::to_string(mask);
}

}  // namespace

v1::Join MakeIdentity(const JobOptions& options) {
  std::random_device random;
  v1::Join join;
  join.set_job(options.job);
  if (options.max_workers == 0) {
    join.set_rank(options.rank);
    join.set_world_size(options.world_size);
  }
  join.set_min_workers(options.min_workers);
  join.set_max_workers(options.max_workers);
  join.set_incarnation(std::uniform_int_distribution<uint64_t>(1)(random));
  join.set_host(HostName());
  join.set_pid(getpid());
  join.set_machine(MachineName());
  return join;
}

}  // namespace gradcoord::client
