// The command line of `gradcoord`: its flags, their checks and its help.

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <string_view>
#include <utility>

#include <CLI/CLI.hpp>

#include "gradcoord/client/options.h"
#include "gradcoord/core/address.h"
#include "gradcoord/core/text.h"
#include "gradcoord/core/version.h"
#include "gradcoord/flags/values.h"
#include "gradcoord/proto/abseil_log.h"
#include "gradcoord/proto/grpc_locks.h"
#include "gradcoord/server/kubernetes_workload.h"
#include "messages.h"
#include "options.h"

namespace gradcoord::cli {
namespace {

using flags::AddAddress, flags::AddChoice, flags::AddCount, flags::AddDuration, flags::AddJob,
    flags::AddSize, flags::AddText, flags::AddValue;

constexpr Time kShortestTimer = std::chrono::milliseconds(1);
constexpr Time kShortestLease = std::chrono::milliseconds(100);
constexpr size_t kLargestCount = 1'000'000'000;
constexpr size_t kMostEnded = 1000;
constexpr size_t kHelpColumn = 34;
constexpr size_t kMessageBytes = 600;
constexpr std::array<std::string_view, 3> kLogLevels = {"info", "warn", "off"};
constexpr std::array<std::string_view, 2> kLogFormats = {"text", "json"};

void AddHttpNames(CLI::App& app, std::vector<std::string>& names) {
  const auto store = [&names](const CLI::results_t& values) {
    for (const std::string& value : values) {
      const std::optional<Address> address = ParseAddress(std::string{Trim(value)} + ":0");
      if (!address) throw flags::BadValue("--http-name", value, "a host's name, with no port");
      names.push_back(address->host);
    }
    return true;
  };
  app.add_option("--http-name", CLI::callback_t(store),
                 "Another name that it answers to; repeatable")
      ->type_name("NAME")
      ->take_all()
      ->delimiter(',')
      ->needs("--http");
}

// Flags that are added after this and the next two fall in their last group of the help.
void AddCoordinator(CLI::App& app, CoordinatorOptions& options) {
  AddAddress(app, "--listen", options.listen, "Where workers connect; port 0 picks a free one");
  AddAddress(app, "--http", options.http, "Serve metrics, probes and the status page here");
  AddHttpNames(app, options.http_names);
  app.add_flag("--allow-unauthenticated", options.allow_unauthenticated,
               "Let anyone in, even on an address that is not loopback");
  AddChoice(app, "--log-level", "LEVEL", options.log_level, kLogLevels);

  server::Config& config = options.config;
  app.option_defaults()->group("Coordinator timers (500ms, 10s, 10m, 1h)");
  AddDuration(app, "--grace", config.grace, Time::zero(),
              "How long a closed stream has to come back");
  AddDuration(app, "--silence-timeout", config.silence_timeout, kShortestTimer,
              "Give up on a rank that sends nothing this long");
  AddDuration(app, "--stall-warning", config.stall_warning, kShortestTimer,
              "Warn of a rank that hangs this long while others wait");
  AddDuration(app, "--stall-timeout", config.stall_timeout, kShortestTimer,
              "Free the others after this long; a pool evicts the rank");
  AddDuration(app, "--busy-timeout", config.busy_timeout, kShortestTimer,
              "The same, for a rank that shows that it still works");
  AddDuration(app, "--settle", config.settle, Time::zero(),
              "How long a failing round waits to hear from the rest");
  AddDuration(app, "--gather", config.gather, Time::zero(),
              "How long a new elastic job waits for one more worker");
  AddDuration(app, "--abandon-timeout", config.abandon_timeout, kShortestTimer,
              "Forget a job that nobody comes back to for this long");

  app.option_defaults()->group("Coordinator limits");
  AddCount(app, "--max-jobs", config.max_jobs, kLargestCount, "Jobs at one time");
  AddCount(app, "--max-ranks", config.max_ranks, kLargestCount, "Ranks over all jobs");
  AddSize(app, "--max-job-bytes", config.max_job_bytes, "Memory held for one job");
  AddSize(app, "--max-bytes", config.max_bytes, "Memory held for all jobs");
  AddCount(app, "--keep-ended", config.keep_ended, kMostEnded,
           "Post-mortems of jobs, each for a week", 0);
  AddCount(app, "--threads", options.threads, kMaxThreads,
           "Threads that serve workers, one for each 256");
}

void AddStore(CLI::App& app, CoordinatorOptions& options) {
  server::KubernetesStoreOptions& kubernetes = options.kubernetes;
  app.option_defaults()->group("Store, for restarts and standbys");
  AddText(app, "--state-dir", "DIR", options.state_dir, "Keep jobs in this directory");
  AddText(app, "--kubernetes-store", "NAME", kubernetes.name,
          "Keep them in the Kubernetes API, under this name")
      ->excludes("--state-dir");
  AddText(app, "--kubernetes-namespace", "NAME", kubernetes.kubernetes_namespace,
          "Its namespace; by default the pod's")
      ->needs("--kubernetes-store");
  AddText(app, "--kubernetes-credentials", "DIR", kubernetes.credentials,
          "Holds token, ca.crt and namespace; by default the pod's")
      ->needs("--kubernetes-store");
  AddAddress(app, "--advertise", options.advertise,
             "Where standbys send workers to reach this coordinator");
  AddDuration(app, "--lease-duration", options.lease_duration, kShortestLease,
              "Replace a leader that is silent this long");
}

void AddAccess(CLI::App& app, access::Options& options) {
  app.option_defaults()->group("Access");
  AddText(app, "--token-file", "FILE", options.token_file,
          "Callers need one of its tokens, one a line");
  AddText(app, "--tls-cert", "FILE", options.tls_cert, "Speak TLS, with this PEM chain");
  AddText(app, "--tls-key", "FILE", options.tls_key, "Its private key")->needs("--tls-cert");
  app.get_option("--tls-cert")->needs("--tls-key");
  AddText(app, "--tls-client-ca", "FILE", options.tls_client_ca,
          "Callers need a certificate that this CA signed")
      ->needs("--tls-cert");
  app.add_flag("--allow-plaintext-token", options.allow_plaintext_token,
               "Take tokens without TLS, even beyond loopback");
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

constexpr const char* kServeFooter =
    R"(Workers find it through GRADCOORD_ADDRESS. It prints where it listens, logs to standard
error, and stops on SIGINT or SIGTERM.

To listen beyond loopback it needs --token-file, --tls-client-ca or --allow-unauthenticated,
and with tokens also TLS or --allow-plaintext-token. 0.0.0.0 is IPv4 alone, and [::] is both
families. The host's own name then means all its addresses, even where it resolves to loopback.

With a wildcard --listen, --advertise defaults to the address of the default route's interface.

Example:
  gradcoord serve --listen 127.0.0.1:7411)";

CLI::App& AddServe(CLI::App& app, CoordinatorOptions& options) {
  CLI::App& serve =
      AddCommand(app, "serve", "Serve as the coordinator of any number of jobs", kServeFooter);
  AddChoice(serve, "--log-format", "FORMAT", options.log_format, kLogFormats);
  AddCoordinator(serve, options);
  AddStore(serve, options);
  AddAccess(serve, options.access);
  return serve;
}

// CLI11 is not told of the workers' command, so its own usage line would leave it out.
struct RunFormatter : CLI::Formatter {
  RunFormatter() { column_width(kHelpColumn); }
  std::string make_usage(const CLI::App* /*app*/, std::string name) const override {
    return "Usage: " + name + " -n N [OPTIONS] -- COMMAND...\n";
  }
};

constexpr const char* kRunFooter =
    R"(Each worker gets GRADCOORD_ADDRESS, GRADCOORD_JOB, GRADCOORD_RANK and GRADCOORD_WORLD_SIZE,
and torchrun's variables, such as RANK, LOCAL_RANK and MASTER_PORT. Unless you have set
OMP_NUM_THREADS, it gets its share of the cores there. Only rank 0 gets standard input. This
coordinator has no store, tokens or TLS. Give --listen a port to use `gradcoord status` on it.

SIGINT, SIGTERM, SIGHUP and SIGQUIT are passed on, and SIGKILL follows after --kill-after or a
second Ctrl-C. SIGUSR1, SIGUSR2 and Ctrl-Z are passed on too. No process outlives the run.

The exit code is that of the first worker to fail, or 128 plus its signal. It is 127 if the
command was not found, and 126 if it cannot be run.

Example:
  gradcoord run -n 4 -- gradcoord-worker --data README.md --steps 100)";

CLI::App& AddRun(CLI::App& app, RunOptions& options) {
  CLI::App& run = AddCommand(app, "run", "Run a coordinator and N local workers", kRunFooter);
  run.prefix_command()->formatter(std::make_shared<RunFormatter>());
  AddCount(run, "-n,--workers", options.workers, kMaxLocalWorkers, "How many workers (required)");
  AddCount(run, "--max-failures", options.max_failures, kMaxLocalWorkers,
           "How many workers of an elastic job may fail without stopping the rest", 0);
  AddJob(run, options.job, "The job's name (default: a new one for each run)");
  AddDuration(run, "--stop-after", options.stop_after, Time::zero(),
              "From the first failure until the other workers get SIGTERM");
  AddDuration(run, "--kill-after", options.kill_after, Time::zero(),
              "From a signal to stop until SIGKILL; allow for a checkpoint");
  AddCoordinator(run, options.coordinator);
  return run;
}

// A lone address with port 0 passes, for FetchStatus to explain.
std::optional<std::string> CheckAddresses(const std::string& text) {
  std::vector<Address> addresses;
  return ParseAddress(text) ? std::nullopt : ParseAddresses(text, addresses);
}

// A command that calls a coordinator at `address`.
CLI::App& AddCaller(CLI::App& app, const std::string& name, const std::string& description,
                    const std::string& notes, const std::string& example, std::string& address,
                    Time& timeout) {
  CLI::App& command = AddCommand(
      app, name, description,
      notes +
          "\n\nIt presents GRADCOORD_TOKEN or GRADCOORD_TOKEN_FILE, and reads GRADCOORD_TLS_CA, "
          "_CERT,\n_KEY, _SERVER_NAME and GRADCOORD_ALLOW_PLAINTEXT_TOKEN, as workers do.\n\n"
          "Example:\n  gradcoord " +
          name + " --address 127.0.0.1:7411 --job run1 " + example);
  const std::string inherited = Variable("GRADCOORD_ADDRESS");
  if (!inherited.empty()) address = inherited;
  const auto read = [&address](const std::string& text) {
    address = Trim(text);
    return !CheckAddresses(text).has_value();
  };
  AddValue(command, "--address", "HOST:PORT",
           "The coordinator, or several; GRADCOORD_ADDRESS if set",
           "HOST:PORT with a port up to 65535, or several with commas between them", read)
      ->default_str(address);
  AddDuration(command, "--timeout", timeout, kShortestTimer, "The longest wait for a reply");
  return command;
}

CLI::App& AddStatus(CLI::App& app, StatusOptions& options) {
  CLI::App& status = AddCaller(
      app, "status", "Show a coordinator's jobs, and who holds them up",
      "In a large job it shows the members and groups that need attention, and counts the rest.\n"
      "It follows a standby to its leader, and exits with 1 if only a standby answers.",
      "--json", options.address, options.timeout);
  AddJob(status, options.job, "Show this job alone, also after it has ended");
  status.add_flag("--stacks", options.stacks, "Show each rank's Python stack, equal ones together")
      ->needs("--job");
  status.add_flag("--json", options.json, "Print JSON, with every member, instead of tables");
  return status;
}

CLI::App& AddDrain(CLI::App& app, DrainOptions& options) {
  CLI::App& drain =
      AddCaller(app, "drain", "Take a rank or a host out of an elastic job, losing no step",
                "It is refused if fewer than the job's minimum would remain.\n"
                "A worker that is out has no rank, so give --undo its host.",
                "--host node-7 --wait 5m", options.address, options.timeout);
  AddJob(drain, options.job, "The job (required)");
  AddCount(drain, "--rank", options.rank, limits::kWorldSize - 1,
           "The process that has this rank now", 0);
  AddText(drain, "--host", "NAME", options.host, "Every process there, also those that come later")
      ->excludes("--rank");
  drain.add_flag("--undo", options.undo, "Let them back in");
  AddDuration(drain, "--wait", options.wait, Time::zero(),
              "Wait this long at most until they are out")
      ->excludes("--undo");
  return drain;
}

CLI::App& AddScaleToZero(CLI::App& app, server::ScaleToZeroOptions& options) {
  CLI::App& command = AddCommand(
      app, "scale-to-zero", "In Kubernetes, remove the pods of a finished job",
      "It waits until no pod of the workload is in its init containers, where the training chart\n"
      "runs workers.\n\nExample:\n  gradcoord scale-to-zero --workload deployment/pool --after 5m");
  AddText(command, "--workload", "KIND/NAME", options.workload,
          "A deployment or a statefulset, in the pod's namespace")
      ->required();
  AddDuration(command, "--after", options.after, Time::zero(), "How long the pods then stay");
  AddText(command, "--kubernetes-credentials", "DIR", options.credentials,
          "Holds token, ca.crt and namespace; by default the pod's");
  return command;
}

// CLI11 reports through exceptions. They end in RunCommandLine.
[[noreturn]] void Refuse(const std::string& message) { throw CLI::ValidationError(message); }

[[noreturn]] void RefuseStray(const std::string& word) {
  Refuse((word.starts_with('-') ? "unknown option " : "unexpected argument ") + Quote(word));
}

void CheckServe(const CLI::App& serve) {
  if (serve.count("--state-dir") + serve.count("--kubernetes-store") > 0) return;
  // Or the user would count on a failover that cannot happen.
  for (const std::string flag : {"--advertise", "--lease-duration"}) {
    if (serve.count(flag) > 0) Refuse(flag + " needs --state-dir or --kubernetes-store");
  }
}

void CheckDrain(const CLI::App& drain) {
  if (drain.count("--job") == 0) Refuse("say which job to drain, with --job NAME");
  if (drain.count("--rank") + drain.count("--host") == 0) {
    Refuse("say whom to drain, with --rank N or --host NAME");
  }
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
  if (options.max_failures >= options.workers) {
    Refuse("--max-failures is " + std::to_string(options.max_failures) +
           "; it must be less than -n");
  }
  const size_t max_ranks = options.coordinator.config.max_ranks;
  if (static_cast<size_t>(options.workers) > max_ranks) {
    Refuse("-n is " + std::to_string(options.workers) + ", more than the " +
           std::to_string(max_ranks) + " of --max-ranks");
  }
}

int RunCommandLine(int argc, char** argv) {
  CLI::App app("Coordinates the global scalars of distributed training: norm, loss and weight.",
               "gradcoord");
  app.get_formatter()->column_width(kHelpColumn);
  app.get_formatter()->label("SUBCOMMAND", "COMMAND");
  app.require_subcommand(0, 1)->allow_extras();
  app.footer(
      "See gradcoord COMMAND --help for a command's options. A bad command line exits with 2.");
  AddVersion(app);
  CoordinatorOptions serve_options;
  RunOptions run_options;
  StatusOptions status_options;
  server::ScaleToZeroOptions scale_options;
  DrainOptions drain_options;
  const CLI::App& serve = AddServe(app, serve_options);
  const CLI::App& run = AddRun(app, run_options);
  const CLI::App& status = AddStatus(app, status_options);
  const CLI::App& drain = AddDrain(app, drain_options);
  const CLI::App& scale = AddScaleToZero(app, scale_options);

  // CLI11 never sees a worker's arguments, since it would rewrite ones like "[1,2]".
  int own = 1;
  while (own < argc && std::string_view(argv[own]) != "--") ++own;
  const std::span<char*> rest(argv + own, argv + argc);
  try {
    app.parse(own, argv);
    const std::vector<std::string> stray = app.remaining(/*recurse=*/!run.parsed());
    if (app.get_subcommands().empty() && (stray.empty() || !stray[0].starts_with('-'))) {
      Refuse((stray.empty() ? "no command given" : "unknown command " + Quote(stray[0])) +
             "; the commands are serve, run, status, drain and scale-to-zero");
    }
    if (!stray.empty()) RefuseStray(stray[0]);
    if (!run.parsed() && rest.size() > 1) RefuseStray(rest[1]);
    if (serve.parsed()) CheckServe(serve);
    if (drain.parsed()) CheckDrain(drain);
    if (run.parsed()) CompleteRun(run_options, run.remaining(), rest);
    // The flag was checked when it was read, so a bad address came from the environment.
    const auto problem =
        CheckAddresses(drain.parsed() ? drain_options.address : status_options.address);
    if (problem && (status.parsed() || drain.parsed())) {
      Refuse("GRADCOORD_ADDRESS: " + *problem);
    }
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    std::string help = "gradcoord";
    for (const CLI::App* command : {&serve, &run, &status, &drain, &scale}) {
      if (command->parsed()) help += " " + command->get_name();
    }
    Say(Printable(error.what(), kMessageBytes) + " (see " + help + " --help)");
    return kExitUsage;
  }
  if (serve.parsed()) return Serve(serve_options);
  if (drain.parsed()) return Drain(drain_options);
  if (scale.parsed()) {
    std::signal(SIGPIPE, SIG_IGN);  // The API server may close a connection.
    const absl::Status scaled = server::ScaleToZero(scale_options, Say);
    return scaled.ok() ? 0 : Fail(scaled);
  }
  return run.parsed() ? Run(std::move(run_options)) : ShowStatus(status_options);
}

}  // namespace
}  // namespace gradcoord::cli

int main(int argc, char** argv) {
  // Otherwise a socket could take a closed stream's number, and receive what is printed.
  for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; ++fd) {
    if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDWR) < 0) break;
  }
  gradcoord::proto::QuietAbseilLog();
  gradcoord::proto::SkipLockOrderChecks();
  return gradcoord::cli::RunCommandLine(argc, argv);
}
