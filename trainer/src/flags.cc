#include "flags.h"

#include <CLI/CLI.hpp>
#include <charconv>
#include <cmath>
#include <limits>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "gradcoord/core/version.h"

namespace gradcoord::trainer {
namespace {

constexpr int64_t kMaxSteps = 1'000'000'000;
constexpr int kMaxBatch = 65536;
constexpr int kMaxMicrobatches = 4096;
constexpr int64_t kCheckpointEvery = 100;
constexpr double kMaxTimeoutSeconds = 86400;

constexpr const char* kDescription =
    "Trains a small byte-level language model on a text file, as one rank of a gradcoord job.\n"
    "Any number of workers gives the same losses up to rounding, which a --learning-rate above\n"
    "the default can magnify.";

constexpr const char* kFooter = R"(Environment:
  GRADCOORD_ADDRESS           The coordinator's HOST:PORT
  GRADCOORD_JOB               The job's name
  GRADCOORD_THREADS           Threads for this rank's matrix products (default 1)
  GRADCOORD_NO_RESTART        If 1, a fixed-size job does not wait for a rank that has died
  GLOO_SOCKET_IFNAME          The interface for Gloo (default: one that the other ranks can reach)
  RANK, WORLD_SIZE            Set by the launcher; those of Open MPI, MPICH and srun work too

Example:
  gradcoord run -n 4 -- gradcoord-worker --data book.txt --steps 300 --log steps.jsonl)";

// CLI11's own conversions read "010" as octal and wrap "-1" into an unsigned number.
template <typename Number>
std::optional<Number> ParseNumber(const std::string& text) {
  auto digits = absl::StripAsciiWhitespace(text);
  if (!digits.empty() && digits.front() == '+') digits.remove_prefix(1);
  Number number{};
  const char* const end = digits.data() + digits.size();
  const auto [stop, error] = std::from_chars(digits.data(), end, number);
  return error == std::errc() && stop == end ? std::optional(number) : std::nullopt;
}

// Adds a flag whose text `take` stores, returning false if it is not what is `expected`.
template <typename Take>
CLI::Option* Add(CLI::App& app, const std::string& name, const std::string& help,
                 const std::string& expected, Take take) {
  const auto convert = [=](const std::string& text) {
    if (take(text)) return;
    throw CLI::ValidationError(name.substr(0, name.find(',')) + " must be " + expected + ", not " +
                               Quote(text));
  };
  return app.add_option_function<std::string>(name, convert, help)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
}

template <typename Text>
CLI::Option* AddText(CLI::App& app, const std::string& name, const std::string& help,
                     const std::string& expected, Text& target) {
  return Add(app, name, help, expected, [&target](const std::string& text) {
    target = text;
    return !text.empty();
  });
}

template <typename Integer>
void AddInteger(CLI::App& app, const std::string& name, const std::string& help, Integer least,
                Integer most, Integer& target) {
  const auto take = [=, &target](const std::string& text) {
    const std::optional<Integer> number = ParseNumber<Integer>(text);
    target = number.value_or(least);
    return number && *number >= least && *number <= most;
  };
  Add(app, name, absl::StrCat(help, " (default ", target, ")"),
      absl::StrCat("a whole number from ", least, " to ", most), take)
      ->type_name("N");
}

bool TakePositive(const std::string& text, double& target) {
  target = ParseNumber<double>(text).value_or(0);
  return std::isfinite(target) && target > 0;
}

std::string WithDefault(const char* help, double value) {
  return absl::StrCat(help, " (default ", FormatNumber(value), ")");
}

void AddSettings(CLI::App& app, Settings& settings) {
  AddInteger<int64_t>(app, "--steps", "The step to reach", 1, kMaxSteps, settings.steps);
  AddInteger<uint64_t>(app, "--seed", "Chooses the starting parameters and the batches", 0,
                       std::numeric_limits<uint64_t>::max(), settings.seed);
  AddInteger(app, "--batch", "Mean documents in a step, over all ranks", 1, kMaxBatch,
             settings.batch);
  AddInteger(app, "--microbatches,--accumulate", "Parts that a rank's share of a step is cut into",
             1, kMaxMicrobatches, settings.microbatches);
  Add(app, "--learning-rate", WithDefault("AdamW's peak learning rate", settings.learning_rate),
      "a positive number",
      [&](const std::string& text) { return TakePositive(text, settings.learning_rate); })
      ->type_name("X");
  Add(app, "--max-norm", WithDefault("Clip the gradient to this norm", *settings.max_norm),
      "a positive number or none",
      [&](const std::string& text) {
        settings.max_norm.reset();
        return text == "none" || TakePositive(text, settings.max_norm.emplace());
      })
      ->type_name("X|none");
  AddInteger(app, "--replicas", "Copies of the sharded model; divides a fixed world size", 1,
             limits::kWorldSize, settings.replicas);
}

void AddFlags(CLI::App& app, Flags& flags) {
  AddText(app, "--data", "The text to train on; each line is a document (required)",
          "a file's name", flags.data)
      ->type_name("FILE");
  AddSettings(app, flags.settings);
  Add(app, "--device", "Where to compute (default cpu)", "cpu or cuda",
      [&](const std::string& text) {
        flags.device = text == "cuda" ? DeviceType::kCuda : DeviceType::kCpu;
        return text == "cpu" || text == "cuda";
      })
      ->type_name("cpu|cuda");
  AddText(app, "--log", "Rank 0 appends a JSON line to it for each step", "a file's name",
          flags.log)
      ->type_name("FILE");
  AddText(app, "--checkpoint", "A directory that all ranks share, to save to and resume from",
          "a directory's name", flags.checkpoint)
      ->type_name("DIR");
  AddInteger<int64_t>(app, "--checkpoint-every", "Steps between checkpoints", 1, kMaxSteps,
                      flags.settings.checkpoint_every.emplace(kCheckpointEvery));
  AddInteger(app, "--min-workers", "Makes the job elastic; it waits while it has fewer", 1,
             limits::kWorldSize, flags.min_workers = 1);
  AddInteger(app, "--max-workers", "Makes the job elastic; any more wait as spares", 1,
             limits::kWorldSize, flags.max_workers = limits::kWorldSize);
  AddText(app, "--address", "The coordinator (default $GRADCOORD_ADDRESS)", "HOST:PORT",
          flags.address)
      ->type_name("HOST:PORT");

  using Seconds = std::chrono::duration<double>;
  Add(app, "--timeout",
      WithDefault("Wait for the coordinator and the other ranks", Seconds(flags.timeout).count()),
      "a positive number of seconds, at most " + FormatNumber(kMaxTimeoutSeconds),
      [&](const std::string& text) {
        double seconds = 0;
        if (!TakePositive(text, seconds) || seconds > kMaxTimeoutSeconds) return false;
        flags.timeout = std::chrono::ceil<std::chrono::milliseconds>(Seconds(seconds));
        return true;
      })
      ->type_name("SECONDS");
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
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return std::optional<Flags>();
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
  if (app.count("--min-workers") + app.count("--max-workers") == 0) {
    flags.min_workers = flags.max_workers = 0;
  }
  if (!flags.checkpoint) {
    if (app.count("--checkpoint-every") > 0) {
      return UsageError("--checkpoint-every needs --checkpoint DIR");
    }
    flags.settings.checkpoint_every.reset();
  }
  return std::optional(flags);
}

}  // namespace gradcoord::trainer
