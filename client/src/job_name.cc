#include "gradcoord/client/job_name.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <initializer_list>
#include <iterator>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "gradcoord/core/files.h"
#include "gradcoord/core/network.h"
#include "gradcoord/core/text.h"
#include "gradcoord/credentials/digest.h"
#include "gradcoord/proto/hosts.h"
#include "this_process.h"

namespace gradcoord {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

constexpr size_t kLabelBytes = 32;
constexpr size_t kDigits = 12;
constexpr std::array<std::string_view, 7> kOwnOptions = {
    "address", "rank", "local-rank", "node-rank", "device", "device-id", "gpu"};

Words CommandOf(const JobOptions& options) {
  return options.command.empty() ? client::CommandLine() : options.command;
}

// The start of the program's file name, for people.
std::string Label(const Words& command) {
  std::string name = fs::path(command.front()).filename().string().substr(0, kLabelBytes);
  const auto is_odd = [](char c) {
    return !absl::ascii_isalnum(c) && c != '.' && c != '-' && c != '_';
  };
  name.erase(std::ranges::find_if(name, is_odd), name.end());
  return name.empty() || name.front() == '-' ? "run" : name;
}

// NAME=VALUE for those that are set.
Words Settings(std::initializer_list<const char*> names) {
  Words settings;
  for (const char* name : names) {
    const std::string value = Variable(name);
    if (!value.empty()) settings.push_back(absl::StrCat(name, "=", value));
  }
  return settings;
}

// Two runs cannot listen on one port, but each host has a loopback of its own.
Words TorchRun() {
  Words id = Settings({"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"});
  std::erase(id, "TORCHELASTIC_RUN_ID=none");  // torchrun's default.
  const std::string master = Variable("MASTER_ADDR");
  if (master == "localhost" || IsLoopback(master)) id.push_back(proto::DescribeHost("").id());
  return id;
}

// What the launcher that gave this process its rank gives all ranks of that launch, if anything.
Words LaunchId(std::string_view rank_variable) {
  if (rank_variable == "RANK" || rank_variable == "GRADCOORD_RANK") return TorchRun();
  if (rank_variable == "OMPI_COMM_WORLD_RANK") {
    return Settings(
        {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports"});
  }
  if (rank_variable == "PMI_RANK") return Settings({"PMI_JOBID", "PMI_KVSNAME", "PMIX_NAMESPACE"});
  if (rank_variable == "SLURM_PROCID" && !Variable("SLURM_JOB_ID").empty()) {
    return Settings({"SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_STEP_ID"});
  }
  return {};
}

// Who runs the program, where, and as part of which scheduler's job.
Words Surroundings(const std::string& program) {
  Words facts = Settings(
      {"SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "TORCHELASTIC_RUN_ID"});
  std::error_code error;
  const fs::path folder = fs::current_path(error);
  facts.insert(facts.end(), {client::KubernetesWorkload(), client::UserName(), folder,
                             (folder / program).lexically_normal()});
  return facts;
}

// Without what the workers of one run differ in: their way to the coordinator, rank and device.
Words Arguments(const Words& command, const JobOptions& options) {
  const auto is_own = [](const std::string& word) {
    std::string name = word.substr(0, word.find('='));
    name.erase(0, name.find_first_not_of('-'));
    std::ranges::replace(name, '_', '-');
    return std::ranges::count(kOwnOptions, name) > 0;
  };
  Words arguments;
  for (auto word = command.begin() + 1; word != command.end(); ++word) {
    const bool is_value = word[-1].starts_with('-') && word[-1].find('=') == std::string::npos;
    const bool is_rank = options.max_workers == 0 && !is_value &&
                         ParseInt(*word).value_or(options.world_size) < options.world_size;
    if (is_own(*word) || (is_value && !word->starts_with('-') && is_own(word[-1])) || is_rank) {
      continue;
    }
    const std::string rest = absl::StrReplaceAll(*word, {{options.address, ""}});
    if (!rest.empty()) arguments.push_back(rest);
  }
  return arguments;
}

std::string Name(const std::string& label, Words facts) {
  facts.push_back(client::KubernetesNamespace());
  const std::string digest = credentials::Sha256Hex(absl::StrJoin(facts, std::string(1, '\0')));
  return label + "-" + digest.substr(0, kDigits);
}

}  // namespace

std::string JobName(const JobOptions& options) {
  if (!options.job.empty()) return options.job;
  if (std::string name = Variable("GRADCOORD_JOB"); !name.empty()) return name;
  if (options.address.empty() || options.host_rank) return "default";

  const Words command = CommandOf(options);
  const bool elastic = options.max_workers != 0;
  if (!elastic && options.world_size == 1) {
    const v1::Join own = proto::DescribeProcess();
    return Name(Label(command),
                {own.host(), proto::DescribeHost("").id(), std::to_string(own.pid())});
  }
  const std::string_view rank_variable = client::RankVariable();
  Words facts = LaunchId(rank_variable);
  // The ranks of one launch may run different programs, but a pool's workers are all alike.
  // No launcher sets GRADCOORD_RANK with no name, so the id may be one that a shell exports.
  if (!elastic && !facts.empty() && rank_variable != "GRADCOORD_RANK") return Name("run", facts);
  std::ranges::move(Surroundings(command.front()), std::back_inserter(facts));
  std::ranges::move(Arguments(command, options), std::back_inserter(facts));
  return Name(Label(command), facts);
}

std::string NewJobName(const JobOptions& options) {
  return Label(CommandOf(options)) + "-" + RandomHex().substr(0, kDigits);
}

}  // namespace gradcoord
