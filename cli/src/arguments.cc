#include "arguments.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string_view>

#include <CLI/CLI.hpp>

#include "absl/strings/ascii.h"
#include "gradcoord/core/address.h"
#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "gradcoord/core/version.h"
#include "messages.h"
#include "units.h"

namespace gradcoord::cli {
namespace {

constexpr Time kShortestTimer = std::chrono::milliseconds(1);
constexpr Time kLongestTimer = std::chrono::hours(24 * 30);
constexpr size_t kSmallestBudget = size_t{1} << 10;
constexpr size_t kLargestCount = 1'000'000'000;
constexpr size_t kHelpColumn = 34;
constexpr size_t kMessageBytes = 600;
constexpr std::array<std::string_view, 3> kLogLevels = {"info", "warn", "off"};

// CLI11 reports through exceptions. They end in ParseArguments.
[[noreturn]] void Refuse(const std::string& message) { throw CLI::ValidationError(message); }

// `read` stores the value if it is what `expected` describes, and says whether it was.
CLI::Option* AddValue(CLI::App& app, const std::string& names, const std::string& type,
                      const std::string& help, const std::string& expected,
                      const std::function<bool(const std::string&)>& read) {
  const auto store = [=](const CLI::results_t& values) {
    if (!read(values.back())) {
      Refuse(names.substr(0, names.find(',')) + " is " + Quote(values.back()) + "; it must be " +
             expected);
    }
    return true;
  };
  return app.add_option(names, CLI::callback_t(store), help)->type_name(type)->take_last();
}

CLI::Option* AddDuration(CLI::App& app, const std::string& name, Time& target, Time least,
                         const std::string& help) {
  const std::string expected = "a duration such as 500ms, 10s or 10m, from " +
                               SpellDuration(least) + " to " + SpellDuration(kLongestTimer);
  const auto read = [&target, least](const std::string& text) {
    target = ParseDuration(text).value_or(Time::min());
    return target >= least && target <= kLongestTimer;
  };
  return AddValue(app, name, "TIME", help, expected, read)->default_str(SpellDuration(target));
}

CLI::Option* AddSize(CLI::App& app, const std::string& name, size_t& target,
                     const std::string& help) {
  const auto read = [&target](const std::string& text) {
    target = ParseSize(text).value_or(0);
    return target >= kSmallestBudget;
  };
  const std::string expected =
      "a size such as 512MiB or 2GiB, and at least " + SpellSize(kSmallestBudget);
  return AddValue(app, name, "SIZE", help, expected, read)->default_str(SpellSize(target));
}

template <typename Count>
CLI::Option* AddCount(CLI::App& app, const std::string& names, Count& target, size_t most,
                      const std::string& help) {
  const auto read = [&target, most](const std::string& text) {
    const size_t count = ParseCount(text).value_or(0);
    target = static_cast<Count>(count);
    return count >= 1 && count <= most;
  };
  return AddValue(app, names, "N", help, "a whole number from 1 to " + std::to_string(most), read)
      ->default_str(target == 0 ? "" : std::to_string(target));
}

void AddAddress(CLI::App& app, const std::string& name, std::string& target,
                const std::string& help) {
  const auto read = [&target](const std::string& text) {
    target = Trim(text);
    return ParseAddress(text).has_value();
  };
  const std::string expected =
      "HOST:PORT with a port up to 65535, such as 127.0.0.1:7411 or [::1]:7411";
  AddValue(app, name, "HOST:PORT", help, expected, read)->default_str(target);
}

void AddJob(CLI::App& app, std::string& target, const std::string& help) {
  const auto read = [&target](const std::string& text) {
    target = text;
    return !CheckName("job name", text, limits::kNameBytes).has_value();
  };
  const std::string expected = "1 to " + std::to_string(limits::kNameBytes) + " bytes of UTF-8";
  AddValue(app, "--job", "NAME", help, expected, read)->default_str(target);
}

void AddCoordinator(CLI::App& app, CoordinatorOptions& options) {
  AddAddress(app, "--listen", options.listen, "Where workers connect; port 0 picks a free one");
  const std::string levels = "info, warn or off";
  const auto read_level = [&options](const std::string& text) {
    const std::string name = absl::AsciiStrToLower(std::string(Trim(text)));
    const auto* level =
        std::find(kLogLevels.begin(), kLogLevels.end(), name == "warning" ? "warn" : name);
    if (level == kLogLevels.end()) return false;
    options.log_level = static_cast<LogLevel>(level - kLogLevels.begin());
    return true;
  };
  AddValue(app, "--log-level", "LEVEL", "One of " + levels, levels, read_level)
      ->default_str(std::string(kLogLevels[static_cast<size_t>(options.log_level)]));

  server::Config& config = options.config;
  for (CLI::Option* timer : {
           AddDuration(app, "--grace", config.grace, Time::zero(),
                       "How long a closed stream has to come back"),
           AddDuration(app, "--silence-timeout", config.silence_timeout, kShortestTimer,
                       "Give up on a rank that sends nothing this long"),
           AddDuration(app, "--stall-warning", config.stall_warning, kShortestTimer,
                       "Warn of a live rank that others wait on this long"),
           AddDuration(app, "--stall-timeout", config.stall_timeout, kShortestTimer,
                       "Fail a round that waits this long on a live rank"),
           AddDuration(app, "--settle", config.settle, Time::zero(),
                       "How long a failing round waits to hear from the rest"),
       }) {
    timer->group("Coordinator timers (500ms, 10s, 10m, 1h)");
  }
  for (CLI::Option* limit : {
           AddCount(app, "--max-jobs", config.max_jobs, kLargestCount, "Jobs at one time"),
           AddCount(app, "--max-ranks", config.max_ranks, kLargestCount, "Ranks over all jobs"),
           AddSize(app, "--max-job-bytes", config.max_job_bytes, "Memory held for one job"),
           AddSize(app, "--max-bytes", config.max_bytes, "Memory held for all jobs"),
       }) {
    limit->group("Coordinator limits");
  }
}

void AddVersion(CLI::App& app) {
  app.set_version_flag("--version", std::string("gradcoord ") + Version(),
                       "Print the version and exit");
}

CLI::App& AddCommand(CLI::App& app, const std::string& name, const std::string& description,
                     const std::string& footer) {
  CLI::App& command = *app.add_subcommand(name, description);
  command.footer(footer)->group("Commands");
  AddVersion(command);
  return command;
}

CLI::App& AddServe(CLI::App& app, ServeOptions& options) {
  CLI::App& serve = AddCommand(app, "serve", "Serve as the coordinator of any number of jobs",
                               "Workers find it through GRADCOORD_ADDRESS. It stops on SIGINT or "
                               "SIGTERM.\n\nExample:\n  gradcoord serve --listen 127.0.0.1:7411");
  AddCoordinator(serve, options.coordinator);
  return serve;
}

// CLI11 is not told of the workers' command, so its own usage line would leave it out.
struct RunFormatter : CLI::Formatter {
  RunFormatter() { column_width(kHelpColumn); }
  std::string make_usage(const CLI::App* /*app*/, std::string name) const override {
    return "Usage: " + name + " -n N [OPTIONS] -- COMMAND...\n";
  }
};

CLI::App& AddRun(CLI::App& app, RunOptions& options) {
  CLI::App& run = AddCommand(
      app, "run", "Run a coordinator and N local workers",
      "Each worker gets GRADCOORD_ADDRESS, GRADCOORD_JOB, GRADCOORD_RANK and "
      "GRADCOORD_WORLD_SIZE,\n"
      "and torchrun's RANK, WORLD_SIZE, LOCAL_RANK and LOCAL_WORLD_SIZE. Signals are passed on.\n"
      "The exit code is that of the first worker to fail.\n\n"
      "Example:\n  gradcoord run -n 4 -- gradcoord-worker --data README.md --steps 100");
  run.prefix_command()->formatter(std::make_shared<RunFormatter>());
  AddCount(run, "-n,--workers", options.workers, kMaxLocalWorkers, "How many workers (required)");
  AddJob(run, options.job, "The job's name");
  AddDuration(run, "--stop-after", options.stop_after, Time::zero(),
              "From the first failure until the other workers get SIGTERM");
  AddDuration(run, "--kill-after", options.kill_after, Time::zero(),
              "From a signal to stop until SIGKILL");
  AddCoordinator(run, options.coordinator);
  return run;
}

CLI::App& AddStatus(CLI::App& app, StatusOptions& options) {
  CLI::App& status =
      AddCommand(app, "status", "Show a coordinator's jobs, and who waits on whom",
                 "Example:\n  gradcoord status --address 127.0.0.1:7411 --job run1 --json");
  const char* const inherited = std::getenv("GRADCOORD_ADDRESS");
  if (inherited != nullptr && !Trim(inherited).empty()) options.address = Trim(inherited);
  AddAddress(status, "--address", options.address, "The coordinator; GRADCOORD_ADDRESS if set");
  AddJob(status, options.job, "Show this job alone");
  status.add_flag("--json", options.json, "Print JSON, with every member, instead of tables");
  AddDuration(status, "--timeout", options.timeout, kShortestTimer, "The longest wait for a reply");
  return status;
}

[[noreturn]] void RefuseStray(const std::string& word) {
  Refuse((word.starts_with('-') ? "unknown option " : "unexpected argument ") + Quote(word));
}

// `loose` is what CLI11 left over, and `rest` is "--" and all that follows, if there is one.
void CompleteRun(RunOptions& options, const std::vector<std::string>& loose,
                 std::span<char*> rest) {
  if (!loose.empty() && loose[0].starts_with('-')) RefuseStray(loose[0]);
  if (options.workers == 0) Refuse("say how many workers to start, with -n N");
  if (loose.empty() && !rest.empty()) rest = rest.subspan(1);
  options.command = loose;
  options.command.insert(options.command.end(), rest.begin(), rest.end());
  if (options.command.empty()) Refuse("say what each worker runs, with -- COMMAND...");
  const size_t max_ranks = options.coordinator.config.max_ranks;
  if (static_cast<size_t>(options.workers) > max_ranks) {
    Refuse("-n is " + std::to_string(options.workers) + ", more than the " +
           std::to_string(max_ranks) + " of --max-ranks");
  }
}

}  // namespace

Invocation ParseArguments(int argc, char** argv) {
  CLI::App app("Coordinates the global scalars of distributed training: norm, loss and weight.",
               "gradcoord");
  app.get_formatter()->column_width(kHelpColumn);
  app.get_formatter()->label("SUBCOMMAND", "COMMAND");
  app.require_subcommand(0, 1)->allow_extras();
  app.footer("See gradcoord COMMAND --help for a command's options.");
  AddVersion(app);
  ServeOptions serve_options;
  RunOptions run_options;
  StatusOptions status_options;
  const CLI::App& serve = AddServe(app, serve_options);
  const CLI::App& run = AddRun(app, run_options);
  const CLI::App& status = AddStatus(app, status_options);

  // CLI11 never sees a worker's arguments, since it would rewrite ones like "[1,2]".
  int own = 1;
  while (own < argc && std::string_view(argv[own]) != "--") ++own;
  const std::span<char*> rest(argv + own, argv + argc);
  try {
    app.parse(own, argv);
    const std::vector<std::string> stray = app.remaining(/*recurse=*/!run.parsed());
    if (app.get_subcommands().empty() && (stray.empty() || !stray[0].starts_with('-'))) {
      Refuse((stray.empty() ? "no command given" : "unknown command " + Quote(stray[0])) +
             "; the commands are serve, run and status");
    }
    if (!stray.empty()) RefuseStray(stray[0]);
    if (run.parsed()) {
      CompleteRun(run_options, run.remaining(), rest);
      return run_options;
    }
    if (rest.size() > 1) RefuseStray(rest[1]);
    if (serve.parsed()) return serve_options;
    // The flag was checked when it was read, so this came from the environment.
    if (!ParseAddress(status_options.address)) {
      Refuse("GRADCOORD_ADDRESS: " + BadAddress(status_options.address));
    }
    return status_options;
  } catch (const CLI::Success& request) {
    return Exit{app.exit(request)};
  } catch (const CLI::ParseError& error) {
    std::string help = "gradcoord";
    for (const CLI::App* command : {&serve, &run, &status}) {
      if (command->parsed()) help += " " + command->get_name();
    }
    Say(Printable(error.what(), kMessageBytes) + " (see " + help + " --help)");
    return Exit{kExitUsage};
  }
}

}  // namespace gradcoord::cli
