// gradcoord-worker, the reference worker. docs/guides/reference-worker.md describes it.

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <filesystem>
#include <functional>
#include <iostream>
#include <memory>
#include <new>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "checkpoint/checkpoint_directory.h"
#include "elastic/epoch.h"
#include "elastic/signals.h"
#include "flags.h"
#include "gradcoord/client/options.h"
#include "gradcoord/core/text.h"
#include "gradcoord/proto/abseil_log.h"
#include "gradcoord/proto/grpc_locks.h"
#include "gradcoord/proto/hosts.h"
#include "model/corpus.h"
#include "report/progress.h"
#include "report/step_log.h"

namespace gradcoord::trainer {
namespace {

constexpr int kFailed = 1;
constexpr int kBadFlags = 2;
constexpr int kSignalBase = 128;

absl::StatusOr<JobOptions> FindJob(const Flags& flags) {
  absl::StatusOr<JobOptions> options = OptionsFromEnvironment();
  if (!options.ok()) return options;
  if (flags.elastic) {
    options->min_workers = flags.min_workers;
    options->max_workers = flags.max_workers;
    options->patient = true;
    options->resumable = flags.checkpoint.has_value();
  } else if (options->world_size % flags.settings.replicas != 0) {
    return absl::InvalidArgumentError(absl::StrCat("--replicas ", flags.settings.replicas,
                                                   " does not divide the world size, ",
                                                   options->world_size));
  }
  if (flags.address) options->address = *flags.address;
  options->timeout = flags.timeout;
  options->multiple_of = flags.multiple_of;
  return options;
}

absl::StatusOr<std::shared_ptr<Processor<float>>> MakeProcessor(DeviceType device, int rank) {
  if (device == DeviceType::kCpu) return MakeCpuProcessor<float>();
  const absl::StatusOr<std::optional<int>> local_rank = LocalRankFromEnvironment();
  if (!local_rank.ok()) return local_rank.status();
  // A launcher that gives none is taken to fill one machine after another.
  return MakeGpuProcessor(local_rank->value_or(rank));
}

absl::Status CheckUsersInterface() {
  const std::string name = proto::UsersInterface();
  if (name.empty() ||
      std::ranges::count(InterfaceAddresses(), name, &InterfaceAddress::interface) > 0) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError("GLOO_SOCKET_IFNAME names " + Quote(name) +
                                    ", but this host has no such interface with an address. "
                                    "Unset it to have one chosen");
}

absl::Status CheckLogPath(const std::string& path, const Flags& flags) {
  std::error_code missing;
  if (std::filesystem::equivalent(path, flags.data, missing)) {
    return absl::InvalidArgumentError("the log file " + Quote(path) + " is the data file");
  }
  if (flags.checkpoint && IsCheckpointFile(*flags.checkpoint, path)) {
    return absl::InvalidArgumentError("the log file " + Quote(path) +
                                      " has a name that the checkpoint uses");
  }
  return absl::OkStatus();
}

// Checks all that it can before it makes anyone wait. Returns the exit code.
absl::StatusOr<int> Run(const Flags& flags) {
  if (flags.elastic) CatchStopSignals();
  absl::StatusOr<JobOptions> job_options = FindJob(flags);
  if (!job_options.ok()) return job_options.status();
  if (absl::Status status = CheckUsersInterface(); !status.ok()) return status;
  const auto processor = MakeProcessor(flags.device, job_options->rank);
  if (!processor.ok()) return processor.status();
  const absl::StatusOr<Corpus> corpus = Corpus::Load(flags.data);
  if (!corpus.ok()) return corpus.status();
  if (job_options->address.empty()) {
    return absl::InvalidArgumentError(
        "no coordinator address. Start workers with `gradcoord run -n N -- gradcoord-worker ...`, "
        "or run `gradcoord serve` and put its HOST:PORT in GRADCOORD_ADDRESS or --address");
  }
  const bool logs = flags.log && (flags.elastic || job_options->rank == 0);
  if (logs) {
    if (absl::Status status = CheckLogPath(*flags.log, flags); !status.ok()) return status;
  }
  // Before the log, which may be inside it.
  if (flags.checkpoint) {
    if (absl::Status made = CheckpointFolder(*flags.checkpoint).Make(); !made.ok()) return made;
  }

  Model<float> model({}, *processor);
  Progress progress(stdout, flags.settings.steps);
  Worker worker = {flags, *corpus, model, progress};
  worker.recipe = MakeRecipe(flags.settings, corpus->Fingerprint());
  if (logs) {
    absl::StatusOr<StepLog> opened = StepLog::Open(*flags.log);
    if (!opened.ok()) return opened.status();
    worker.log = *std::move(opened);
  }

  const absl::StatusOr<Ending> ending = JoinAndTrain(*std::move(job_options), worker);
  if (!ending.ok()) return ending.status();
  // Not 0, which would tell a scheduler that the job is done.
  const int signal = CaughtSignal() != 0 ? CaughtSignal() : SIGTERM;
  return *ending == Ending::kStopped ? kSignalBase + signal : 0;
}

int Report(const absl::Status& status, int exit_code) {
  Draw(stderr, "gradcoord-worker: " + Describe(status) + "\n");
  return exit_code;
}

int Main(int argc, const char* const* argv) {
  // A dead peer, a closed pipe and a limit on file size become errors that can be reported.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  proto::QuietAbseilLog();
  proto::SkipLockOrderChecks();

  const absl::StatusOr<std::optional<Flags>> flags = ParseFlags(argc, argv);
  if (!flags.ok()) return Report(flags.status(), kBadFlags);
  if (!flags->has_value()) return 0;
  // Later releases of Gloo narrate each connection on these. The worker writes through stdio.
  std::cout.setstate(std::ios::failbit);
  std::cerr.setstate(std::ios::failbit);
  try {
    const absl::StatusOr<int> exit_code = Run(**flags);
    return exit_code.ok() ? *exit_code : Report(exit_code.status(), kFailed);
  } catch (const std::bad_alloc&) {
    return Report(absl::ResourceExhaustedError("out of memory; each rank holds all of --data"),
                  kFailed);
  }
}

}  // namespace
}  // namespace gradcoord::trainer

int main(int argc, char** argv) { return gradcoord::trainer::Main(argc, argv); }
