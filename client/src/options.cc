#include "gradcoord/client/options.h"

#include <cstdlib>
#include <string_view>

#include "gradcoord/client/status.h"
#include "gradcoord/core/arguments.h"
#include "gradcoord/core/text.h"
#include "gradcoord/core/token.h"

namespace gradcoord {
namespace {

struct Launcher {
  const char* rank;
  const char* world_size;
};

// Innermost first: torchrun may itself run under Slurm.
constexpr Launcher kLaunchers[] = {
    {"GRADCOORD_RANK", "GRADCOORD_WORLD_SIZE"},
    {"RANK", "WORLD_SIZE"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
    {"SLURM_PROCID", "SLURM_NTASKS"},
};

std::string_view Variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : Trim(value);
}

std::optional<std::string> ReadInt(const char* name, const char* partner, int& out) {
  const std::string_view text = Variable(name);
  if (text.empty()) return std::string(partner) + " is set but " + name + " is not; set both";
  const std::optional<int> value = ParseInt(text);
  if (!value) return std::string(name) + " is " + Quote(text) + ", which is not a whole number";
  out = *value;
  return std::nullopt;
}

}  // namespace

absl::Status CheckOptions(const JobOptions& options) {
  const bool elastic = options.min_workers != 0 || options.max_workers != 0;
  std::optional<std::string> problem =
      elastic ? CheckPool(options.job, options.min_workers, options.max_workers)
              : CheckMember(options.job, options.rank, options.world_size);
  if (options.timeout.count() <= 0) problem = "the timeout must be positive";
  if (problem) return ToStatus({ErrorKind::kJoin, "cannot join: " + *problem});
  problem = CheckToken(Trim(options.token));
  return problem ? ToStatus({ErrorKind::kAuth, "cannot join: " + *problem}) : absl::OkStatus();
}

absl::StatusOr<JobOptions> OptionsFromEnvironment() {
  JobOptions options;
  options.address = Variable("GRADCOORD_ADDRESS");
  options.token = Variable("GRADCOORD_TOKEN");
  if (const std::string_view job = Variable("GRADCOORD_JOB"); !job.empty()) options.job = job;
  for (const auto& [rank, world_size] : kLaunchers) {
    if (Variable(rank).empty() && Variable(world_size).empty()) continue;
    std::optional<std::string> problem = ReadInt(rank, world_size, options.rank);
    if (!problem) problem = ReadInt(world_size, rank, options.world_size);
    if (!problem && (problem = CheckMember(options.job, options.rank, options.world_size))) {
      *problem += std::string(" (from GRADCOORD_JOB, ") + rank + " and " + world_size + ")";
    }
    if (problem) return ToStatus({ErrorKind::kJoin, *problem});
    break;
  }
  return options;
}

}  // namespace gradcoord
