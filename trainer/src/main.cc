// gradcoord-worker, the reference worker. docs/reference-worker.md describes it.

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <new>
#include <optional>
#include <stop_token>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "flags.h"
#include "gradcoord/core/text.h"
#include "gradcoord/trainer/checkpoint_directory.h"
#include "gradcoord/trainer/corpus.h"
#include "gradcoord/trainer/progress.h"
#include "gradcoord/trainer/step_log.h"
#include "gradcoord/worker/job.h"
#include "signals.h"
#include "train.h"

namespace gradcoord::trainer {
namespace {

constexpr int kFailed = 1;
constexpr int kBadFlags = 2;
constexpr int kSignalBase = 128;

absl::StatusOr<JobOptions> FindJob(const Flags& flags) {
  absl::StatusOr<JobOptions> options = OptionsFromEnvironment();
  if (!options.ok()) return options;
  if (options->world_size % flags.settings.replicas != 0) {
    return absl::InvalidArgumentError(absl::StrCat("--replicas ", flags.settings.replicas,
                                                   " does not divide the world size, ",
                                                   options->world_size));
  }
  if (flags.address) options->address = *flags.address;
  options->timeout = flags.timeout;
  return options;
}

// A launcher that gives none is taken to fill one machine after another.
absl::StatusOr<int> FindLocalRank(int rank) {
  for (const char* name : {"LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"}) {
    const char* text = std::getenv(name);
    if (text == nullptr || Trim(text).empty()) continue;
    if (const int value = ParseInt(Trim(text)).value_or(-1); value >= 0) return value;
    return absl::InvalidArgumentError(
        absl::StrCat(name, " is ", Quote(text), "; it must be a whole number, 0 or more"));
  }
  return rank;
}

absl::StatusOr<std::shared_ptr<Processor<float>>> MakeProcessor(DeviceType device, int rank) {
  if (device == DeviceType::kCpu) return MakeCpuProcessor<float>();
  const absl::StatusOr<int> local_rank = FindLocalRank(rank);
  if (!local_rank.ok()) return local_rank.status();
  return MakeGpuProcessor(*local_rank);
}

absl::Status CheckLogPath(const std::string& path, const Flags& flags) {
  std::error_code missing;
  if (std::filesystem::equivalent(path, flags.data, missing)) {
    return absl::InvalidArgumentError("the log file " + Quote(path) + " is the data file");
  }
  if (flags.checkpoint && CheckpointDirectory::Reserves(*flags.checkpoint, path)) {
    return absl::InvalidArgumentError("the log file " + Quote(path) +
                                      " has a name that the checkpoint uses");
  }
  return absl::OkStatus();
}

std::string Count(int64_t number, const char* noun) {
  return absl::StrCat(number, " ", noun, number == 1 ? "" : "s");
}

std::string Headline(int64_t parameters, const Corpus& corpus, int world_size, int replicas) {
  return absl::StrCat("training ", Count(parameters, "parameter"), " on ",
                      Count(corpus.size(), "document"), " (", Count(corpus.bytes(), "byte"),
                      ") with ", Count(world_size, "worker"),
                      replicas > 1 ? " in " + Count(replicas, "replica") : "");
}

// Says how a run ended, and returns its exit code.
int Conclude(const Flags& flags, const Outcome& outcome, Progress* progress) {
  const int64_t steps = flags.settings.steps;
  if (progress != nullptr && outcome.resumed_step >= steps) {
    progress->PrintLine(absl::StrCat("nothing to train: the checkpoint in ",
                                     Quote(*flags.checkpoint), " is at step ", outcome.step,
                                     ", and --steps is ", steps));
  } else if (progress != nullptr) {
    progress->Summarize();
  }
  if (outcome.step >= steps) return 0;
  if (progress != nullptr) {
    progress->PrintLine(absl::StrCat("stopped by a signal after step ", outcome.step,
                                     ", which is saved in ", Quote(*flags.checkpoint),
                                     "; the same command resumes"));
  }
  // Not 0, which would tell a scheduler that the job is done.
  return kSignalBase + CaughtSignal().value_or(SIGTERM);
}

absl::StatusOr<int> JoinAndTrain(const Flags& flags, JobOptions job_options, const Corpus& corpus,
                                 const std::shared_ptr<Processor<float>>& processor,
                                 std::optional<StepLog> log) {
  const int rank = job_options.rank;
  Progress progress(stdout, flags.settings.steps);
  const std::stop_source failure;
  job_options.on_failure = [source = failure](const Error&) mutable { source.request_stop(); };
  job_options.on_warning = [&](const StallWarning& warning) {
    if (rank != warning.first_waiting_rank) return;
    progress.Warn(stderr, "gradcoord-worker: warning: " + warning.message);
  };
  absl::StatusOr<Job> job = Connect(std::move(job_options));
  if (!job.ok()) return job.status();

  TrainOptions options = {flags.settings, flags.checkpoint, flags.timeout, failure.get_token(),
                          processor};
  options.wants_stop = [] { return CaughtSignal().has_value(); };
  options.on_start = [&](int64_t parameters, int64_t resumed_step) {
    // Until here a signal ends the process, which has nothing to lose.
    if (flags.checkpoint) CatchStopSignals();
    if (rank != 0) return;
    progress.Start(Headline(parameters, corpus, job->world_size(), flags.settings.replicas));
    if (flags.device != DeviceType::kCpu) {
      progress.PrintLine("rank 0 computes on " + DeviceName(processor->place().device));
    }
    if (resumed_step == 0) return;
    progress.PrintLine(absl::StrCat("resuming after step ", resumed_step,
                                    ", from the checkpoint in ", Quote(*flags.checkpoint)));
  };
  options.on_step = [&](const StepRecord& record) {
    if (rank == 0) progress.Show(record);
    return log ? log->Append(record) : absl::OkStatus();
  };
  const absl::StatusOr<Outcome> outcome = Train(*job, corpus, options);
  if (!outcome.ok()) return outcome.status();
  return Conclude(flags, *outcome, rank == 0 ? &progress : nullptr);
}

// Checks all that it can before it makes anyone wait. Returns the exit code.
absl::StatusOr<int> Run(const Flags& flags) {
  absl::StatusOr<JobOptions> job_options = FindJob(flags);
  if (!job_options.ok()) return job_options.status();
  const auto processor = MakeProcessor(flags.device, job_options->rank);
  if (!processor.ok()) return processor.status();
  const absl::StatusOr<Corpus> corpus = Corpus::Load(flags.data);
  if (!corpus.ok()) return corpus.status();
  if (job_options->address.empty()) {
    return absl::InvalidArgumentError(
        "no coordinator address. Start workers with `gradcoord run -n N -- gradcoord-worker ...`, "
        "or run `gradcoord serve` and put its HOST:PORT in GRADCOORD_ADDRESS or --address");
  }
  const bool logs = flags.log && job_options->rank == 0;
  if (logs) {
    if (absl::Status status = CheckLogPath(*flags.log, flags); !status.ok()) return status;
  }
  // Before the log, which may be inside it.
  if (flags.checkpoint) {
    if (absl::Status made = CheckpointDirectory::Make(*flags.checkpoint); !made.ok()) return made;
  }

  std::optional<StepLog> log;
  if (logs) {
    absl::StatusOr<StepLog> opened = StepLog::Open(*flags.log);
    if (!opened.ok()) return opened.status();
    log = *std::move(opened);
  }
  return JoinAndTrain(flags, *std::move(job_options), *corpus, *processor, std::move(log));
}

int Report(const absl::Status& status, int exit_code) {
  std::fprintf(stderr, "%sgradcoord-worker: %s\n", LineStart(stderr), Describe(status).c_str());
  return exit_code;
}

int Main(int argc, const char* const* argv) {
  // A dead peer, a closed pipe and a limit on file size become errors that can be reported.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);

  const absl::StatusOr<std::optional<Flags>> flags = ParseFlags(argc, argv);
  if (!flags.ok()) return Report(flags.status(), kBadFlags);
  if (!flags->has_value()) return 0;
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
