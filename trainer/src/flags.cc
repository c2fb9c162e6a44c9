#include "flags.h"

#include <array>
#include <cmath>
#include <limits>

#include <CLI/CLI.hpp>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "gradcoord/core/version.h"
#include "gradcoord/flags/values.h"

namespace gradcoord::trainer {
namespace {

using flags::AddChoice, flags::AddCount, flags::AddText, flags::AddValue;

constexpr int64_t kMaxSteps = 1'000'000'000;
constexpr int kMaxBatch = 65536;
constexpr int kMaxMicrobatches = 4096;
constexpr int64_t kCheckpointEvery = 100;
constexpr double kMaxTimeoutSeconds = 86400;
constexpr std::array<std::string_view, 2> kDevices = {"cpu", "cuda"};

constexpr const char* kDescription =
    "Trains a small byte-level language model on a text file, as one rank of a gradcoord job.\n"
    "Any number of workers gives the same losses up to rounding, which a --learning-rate above\n"
    "the default can magnify.";

constexpr const char* kFooter = R"(Environment:
  GRADCOORD_ADDRESS           The coordinator's HOST:PORT
  GRADCOORD_JOB               The job's name (default: one from the launcher, or from this command)
  GRADCOORD_THREADS           Threads for this rank's matrix products (default 1)
  GRADCOORD_NO_RESTART        If 1, a fixed-size job does not wait for a rank that has died
  GRADCOORD_REPLACES_RANKS    If 1, a worker that a signal stops never exits with 0, and the
                              others wait for its replacement
  GLOO_SOCKET_IFNAME          The interface for Gloo (default: one that the other ranks can reach)
  RANK, WORLD_SIZE            Set by the launcher; those of Open MPI, MPICH and srun work too
  LOCAL_RANK                  With --device cuda, the card, modulo their number (default: the rank)

The text is a regular file of at most 1 GiB. Ranks exchange gradients over TCP, with no
authentication or encryption. A run has diverged, and fails, if three steps in a row or its last
are not finite. If --replicas does not divide an elastic epoch's size, the next number that does is
used; the same --multiple-of keeps it exact.

Example:
  gradcoord run -n 4 -- gradcoord-worker --data book.txt --steps 300 --log steps.jsonl)";

bool ReadPositive(const std::string& text, double& target) {
  return absl::SimpleAtod(text, &target) && std::isfinite(target) && target > 0;
}

void AddFlags(CLI::App& app, Flags& flags) {
  Settings& settings = flags.settings;
  AddText(app, "--data", "FILE", flags.data,
          "The text to train on; each line is a document (required)", "a file's name");
  AddCount(app, "--steps", settings.steps, kMaxSteps, "The step to reach");
  AddCount(app, "--seed", settings.seed, std::numeric_limits<uint64_t>::max(),
           "Chooses the starting parameters and the batches", 0);
  AddCount(app, "--batch", settings.batch, kMaxBatch, "Mean documents in a step, over all ranks");
  AddCount(app, "--microbatches,--accumulate", settings.microbatches, kMaxMicrobatches,
           "Parts that a rank's share of a step is cut into");
  AddValue(app, "--learning-rate", "X", "AdamW's peak learning rate", "a positive number",
           [&](const std::string& text) { return ReadPositive(text, settings.learning_rate); })
      ->default_str(FormatNumber(settings.learning_rate));
  AddValue(app, "--max-norm", "X|none", "Clip the gradient to this norm",
           "a positive number or none",
           [&](const std::string& text) {
             settings.max_norm.reset();
             return text == "none" || ReadPositive(text, settings.max_norm.emplace());
           })
      ->default_str(FormatNumber(*settings.max_norm));
  AddCount(app, "--replicas", settings.replicas, limits::kWorldSize,
           "Copies of the sharded model; divides a fixed world size");
  AddChoice(app, "--device", "cpu|cuda", flags.device, kDevices)->description("Where to compute");
  AddText(app, "--log", "FILE", flags.log, "Rank 0 appends a JSON line to it for each step",
          "a file's name");
  AddText(app, "--checkpoint", "DIR", flags.checkpoint,
          "A directory that all ranks share, to save to and resume from", "a directory's name");
  AddCount(app, "--checkpoint-every", settings.checkpoint_every.emplace(kCheckpointEvery),
           kMaxSteps, "Steps between checkpoints");
  AddCount(app, "--min-workers", flags.min_workers, limits::kWorldSize,
           "Makes the job elastic; it waits while it has fewer");
  AddCount(app, "--max-workers", flags.max_workers, limits::kWorldSize,
           "Makes the job elastic; any more wait as spares");
  AddCount(app, "--multiple-of", flags.multiple_of, limits::kWorldSize,
           "Divides the number of workers that train; the rest wait as spares");
  AddText(app, "--address", "HOST:PORT", flags.address,
          "The coordinator (default $GRADCOORD_ADDRESS)", "HOST:PORT");

  using Seconds = std::chrono::duration<double>;
  AddValue(app, "--timeout", "SECONDS", "Wait for the coordinator and the other ranks",
           "a positive number of seconds, at most " + FormatNumber(kMaxTimeoutSeconds),
           [&](const std::string& text) {
             double seconds = 0;
             if (!ReadPositive(text, seconds) || seconds > kMaxTimeoutSeconds) return false;
             flags.timeout = std::chrono::ceil<std::chrono::milliseconds>(Seconds(seconds));
             return true;
           })
      ->default_str(FormatNumber(Seconds(flags.timeout).count()));
}

// This program's help gives a default after the description, and not beside the flag.
void DescribeDefaults(CLI::App& app) {
  for (CLI::Option* option : app.get_options()) {
    if (option->get_default_str().empty()) continue;
    option->description(option->get_description() + " (default " + option->get_default_str() + ")");
    option->default_str("");
  }
}

absl::Status UsageError(const std::string& problem) {
  return absl::InvalidArgumentError(problem + ". See gradcoord-worker --help");
}

}  // namespace

absl::StatusOr<std::optional<Flags>> ParseFlags(int argc, const char* const* argv) {
  Flags flags;
  CLI::App app(kDescription, "gradcoord-worker");
  app.set_version_flag("--version", absl::StrCat("gradcoord-worker ", Version()));
  app.footer(kFooter);
  app.allow_extras();  // To report them here: CLI11 lists them backwards and unquoted.
  AddFlags(app, flags);
  DescribeDefaults(app);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return std::optional<Flags>();
  } catch (const flags::BadValue& bad) {
    return UsageError(bad.flag + " must be " + bad.expected + ", not " + Quote(bad.value));
  } catch (const CLI::ParseError& error) {
    return UsageError(Printable(error.what(), limits::kReasonBytes));
  }
  if (const auto extras = app.remaining(); !extras.empty()) {
    return UsageError("unknown argument " + Quote(extras.front()));
  }
  if (flags.data.empty()) return UsageError("--data FILE is required");
  if (flags.min_workers > flags.max_workers) {
    return UsageError(absl::StrCat("--min-workers ", flags.min_workers,
                                   " is more than --max-workers ", flags.max_workers));
  }
  if (flags.max_workers / flags.multiple_of * flags.multiple_of < flags.min_workers) {
    return UsageError(absl::StrCat("--multiple-of ", flags.multiple_of,
                                   " divides no number from --min-workers ", flags.min_workers,
                                   " to --max-workers ", flags.max_workers));
  }
  flags.elastic = app.count("--min-workers") + app.count("--max-workers") > 0;
  if (!flags.checkpoint) {
    if (app.count("--checkpoint-every") > 0) {
      return UsageError("--checkpoint-every needs --checkpoint DIR");
    }
    flags.settings.checkpoint_every.reset();
  }
  return std::optional(flags);
}

}  // namespace gradcoord::trainer
