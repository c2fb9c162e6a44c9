#include "gradcoord/client/options.h"

#include <cstdlib>
#include <string_view>

#include "gradcoord/client/environment.h"
#include "gradcoord/client/status.h"
#include "gradcoord/core/arguments.h"
#include "gradcoord/core/text.h"
#include "secrets.h"

namespace gradcoord {
namespace {

struct Launcher {
  const char* rank;
  const char* world_size;
};

// Kubernetes gives the pods of an Indexed Job an index, and no size.
constexpr char kJobIndex[] = "JOB_COMPLETION_INDEX";

// Innermost first: torchrun may itself run under Slurm, or in an Indexed Job.
constexpr Launcher kLaunchers[] = {
    {"GRADCOORD_RANK", "GRADCOORD_WORLD_SIZE"},
    {"RANK", "WORLD_SIZE"},
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
    {"SLURM_PROCID", "SLURM_NTASKS"},
    {kJobIndex, "GRADCOORD_WORLD_SIZE"},
};

std::string_view Variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : Trim(value);
}

// An index alone is no rank, since a pool's pods and lone programs have one too.
bool Launched(const Launcher& launcher) {
  const bool has_rank = !Variable(launcher.rank).empty();
  const bool has_size = !Variable(launcher.world_size).empty();
  if (launcher.rank == std::string_view{kJobIndex}) return has_rank && has_size;
  const bool size_is_the_indexed_jobs =
      launcher.world_size == std::string_view{"GRADCOORD_WORLD_SIZE"} &&
      !Variable(kJobIndex).empty();
  return has_rank || (has_size && !size_is_the_indexed_jobs);
}

std::optional<std::string> ReadInt(const char* name, const char* partner, int& out) {
  const std::string_view text = Variable(name);
  if (text.empty()) return std::string(partner) + " is set but " + name + " is not; set both";
  const std::optional<int> value = ParseInt(text);
  if (!value) return std::string(name) + " is " + Quote(text) + ", which is not a whole number";
  out = *value;
  return std::nullopt;
}

void FillCredentials(JobOptions& options) {
  const auto fill = [](std::string& field, const char* name) {
    if (field.empty()) field = Variable(name);
  };
  if (options.token.empty() && options.token_file.empty()) {
    fill(options.token, "GRADCOORD_TOKEN");
    fill(options.token_file, "GRADCOORD_TOKEN_FILE");
  }
  fill(options.tls.ca_file, "GRADCOORD_TLS_CA");
  fill(options.tls.cert_file, "GRADCOORD_TLS_CERT");
  fill(options.tls.key_file, "GRADCOORD_TLS_KEY");
  fill(options.tls.server_name, "GRADCOORD_TLS_SERVER_NAME");
}

}  // namespace

absl::Status CheckOptions(const JobOptions& options) {
  const bool elastic = options.min_workers != 0 || options.max_workers != 0;
  std::optional<std::string> problem =
      elastic ? CheckPool(options.job, options.min_workers, options.max_workers)
              : CheckMember(options.job, options.rank, options.world_size);
  if (options.timeout.count() <= 0) problem = "the timeout must be positive";
  if (problem) return ToStatus({ErrorKind::kJoin, "cannot join: " + *problem});
  const absl::StatusOr<client::Secrets> secrets = client::ReadSecrets(options);
  if (secrets.ok()) return absl::OkStatus();
  return ToStatus({ErrorKind::kAuth, "cannot join: " + std::string{secrets.status().message()}});
}

absl::Status CredentialsFromEnvironment(JobOptions& options) {
  FillCredentials(options);
  const absl::StatusOr<client::Secrets> secrets = client::ReadSecrets(options);
  if (secrets.ok()) return absl::OkStatus();
  return ToStatus({ErrorKind::kAuth, std::string{secrets.status().message()}});
}

absl::StatusOr<JobOptions> OptionsFromEnvironment() {
  JobOptions options;
  options.address = Variable("GRADCOORD_ADDRESS");
  FillCredentials(options);
  if (const std::string_view job = Variable("GRADCOORD_JOB"); !job.empty()) options.job = job;
  for (const auto& [rank, world_size] : kLaunchers) {
    if (!Launched({rank, world_size})) continue;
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
