#include "gradcoord/client/options.h"

#include <cstdlib>
#include <string_view>

#include "absl/strings/numbers.h"
#include "gradcoord/client/job_name.h"
#include "gradcoord/client/status.h"
#include "gradcoord/core/arguments.h"
#include "gradcoord/core/text.h"
#include "secrets.h"
#include "this_process.h"

namespace gradcoord {
namespace {

struct Launcher {
  const char* rank;
  const char* world_size;
};

// Kubernetes gives the pods of an Indexed Job an index, and no size.
constexpr char kJobIndex[] = "JOB_COMPLETION_INDEX";

bool IsSet(const char* name) { return !Variable(name).empty(); }

bool IsTrue(const char* name) {
  bool value = false;
  return absl::SimpleAtob(Variable(name), &value) && value;
}

// Slurm also gives a rank and the allocation's size to a batch script and to salloc's shell, each
// of which is one process.
bool IsSlurmTask() {
  if (!IsSet("SLURM_PROCID")) return false;
  // The steps that Slurm makes for those have numbers just below 2^32.
  if (IsSet("SLURM_STEP_ID")) return ParseInt(Variable("SLURM_STEP_ID")).value_or(-1) >= 0;
  return IsSet("SLURM_STEP_NUM_TASKS") || !IsSet("SLURM_JOB_ID") || Variable("SLURM_PROCID") != "0";
}

// Innermost first: torchrun or mpirun may itself run under Slurm, or in an Indexed Job. Half of a
// pair counts, so that it is reported, except where a launcher is known to set only that half.
std::optional<Launcher> FindLauncher() {
  const bool indexed = IsSet(kJobIndex);
  const bool sized = IsSet("GRADCOORD_WORLD_SIZE");
  if (IsSet("GRADCOORD_RANK") || (sized && !indexed)) {
    return Launcher{"GRADCOORD_RANK", "GRADCOORD_WORLD_SIZE"};
  }
  for (const Launcher& launcher :
       {Launcher{"RANK", "WORLD_SIZE"}, Launcher{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"}}) {
    if (IsSet(launcher.rank) || IsSet(launcher.world_size)) return launcher;
  }
  if (IsSet("PMI_RANK") && (IsSet("PMI_SIZE") || !IsSlurmTask())) {
    return Launcher{"PMI_RANK", "PMI_SIZE"};
  }
  if (IsSlurmTask()) {
    // With --preserve-env, SLURM_NTASKS is still the allocation's.
    const bool counted = IsSet("SLURM_STEP_NUM_TASKS");
    return Launcher{"SLURM_PROCID", counted ? "SLURM_STEP_NUM_TASKS" : "SLURM_NTASKS"};
  }
  // An index alone is no rank, since a pool's pods and lone programs have one too.
  if (indexed && sized) return Launcher{kJobIndex, "GRADCOORD_WORLD_SIZE"};
  return std::nullopt;
}

std::optional<std::string> ReadInt(const char* name, const char* partner, int& out) {
  const std::string text = Variable(name);
  if (text.empty()) return std::string(partner) + " is set but " + name + " is not; set both";
  const std::optional<int> value = ParseInt(text);
  if (!value) return std::string(name) + " is " + Quote(text) + ", which is not a whole number";
  out = *value;
  return std::nullopt;
}

}  // namespace

std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  std::string_view text = value == nullptr ? "" : value;
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  return std::string(Trim(text));
}

std::string_view client::RankVariable() {
  const std::optional<Launcher> launcher = FindLauncher();
  return launcher && IsSet(launcher->rank) ? launcher->rank : "";
}

absl::StatusOr<client::Secrets> client::CheckToJoin(const JobOptions& options) {
  const bool elastic = options.min_workers != 0 || options.max_workers != 0;
  const std::string job = JobName(options);
  std::optional<std::string> problem =
      elastic ? CheckPool(job, options.min_workers, options.max_workers, options.multiple_of)
              : CheckMember(job, options.rank, options.world_size);
  if (!elastic && (options.multiple_of < 1 || options.world_size % options.multiple_of != 0)) {
    problem = "multiple_of is " + std::to_string(options.multiple_of) +
              ", which does not divide world_size=" + std::to_string(options.world_size);
  }
  if (options.timeout.count() <= 0) problem = "the timeout must be positive";
  if (problem) return ToStatus({ErrorKind::kJoin, "cannot join: " + *problem});
  absl::StatusOr<Secrets> secrets = ReadSecrets(options);
  if (secrets.ok()) return secrets;
  return ToStatus({ErrorKind::kAuth, "cannot join: " + std::string{secrets.status().message()}});
}

absl::Status CheckOptions(const JobOptions& options) {
  return client::CheckToJoin(options).status();
}

JobOptions DefaultOptions() {
  JobOptions options{.address = Variable("GRADCOORD_ADDRESS"),
                     .token = Variable("GRADCOORD_TOKEN"),
                     .tls = {.ca_file = Variable("GRADCOORD_TLS_CA"),
                             .cert_file = Variable("GRADCOORD_TLS_CERT"),
                             .key_file = Variable("GRADCOORD_TLS_KEY"),
                             .server_name = Variable("GRADCOORD_TLS_SERVER_NAME")},
                     .token_file = Variable("GRADCOORD_TOKEN_FILE"),
                     .allow_plaintext_token = IsTrue("GRADCOORD_ALLOW_PLAINTEXT_TOKEN")};
  if (IsSet("GRADCOORD_JOB")) options.job = Variable("GRADCOORD_JOB");
  return options;
}

absl::StatusOr<JobOptions> OptionsFromEnvironment() {
  JobOptions options = DefaultOptions();
  if (const std::optional<Launcher> launcher = FindLauncher()) {
    const auto [rank, world_size] = *launcher;
    std::optional<std::string> problem = ReadInt(rank, world_size, options.rank);
    if (!problem) problem = ReadInt(world_size, rank, options.world_size);
    if (!problem && (problem = CheckMember(JobName(options), options.rank, options.world_size))) {
      *problem += std::string(" (from GRADCOORD_JOB, ") + rank + " and " + world_size + ")";
    }
    if (problem) return ToStatus({ErrorKind::kJoin, *problem});
  }
  return options;
}

absl::StatusOr<std::optional<int>> LocalRankFromEnvironment() {
  for (const char* name : {"LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID",
                           "PMI_LOCAL_RANK", "SLURM_LOCALID"}) {
    if (!IsSet(name) ||
        (name == std::string_view{"SLURM_LOCALID"} && IsSet("SLURM_PROCID") && !IsSlurmTask()))
      continue;
    const std::string text = Variable(name);
    if (const int value = ParseInt(text).value_or(-1); value >= 0) return std::optional(value);
    return absl::InvalidArgumentError(std::string(name) + " is " + Quote(text) +
                                      "; it must be a whole number, 0 or more");
  }
  return std::optional<int>();
}

}  // namespace gradcoord
