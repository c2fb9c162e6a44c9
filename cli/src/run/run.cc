#include <cerrno>

#include "commands.h"
#include "coordinator.h"
#include "messages.h"
#include "run/master_port.h"
#include "run/outcome.h"
#include "run/program.h"
#include "run/supervisor.h"
#include "run/worker_parent.h"
#include "signals.h"

namespace gradcoord::cli {

int Run(const RunOptions& options) {
  const std::string& name = options.command[0];
  const std::string program = FindProgram(name);
  if (program.empty()) return FailToStart(name, program, ENOENT);

  std::signal(SIGCHLD, SIG_DFL);  // If it were ignored, exit codes would be thrown away.
  const auto signals = OpenSignals(kSupervisedSignals);
  if (!signals.ok()) return Fail(signals.status());
  const absl::StatusOr<MasterPort> port = ClaimMasterPort();
  if (!port.ok()) return Fail(port.status());
  auto parent = WorkerParent::Fork(options, program, port->number);
  if (!parent.ok()) return Fail(parent.status());
  auto coordinator = Coordinator::Start(options.coordinator);
  if (!coordinator.ok()) return Fail(coordinator.status());
  if ((*coordinator)->http) Say("http on " + (*coordinator)->http->address());

  (*parent)->StartWorkers((*coordinator)->server->address());
  Outcome outcome = Supervise(options, *signals, **parent);
  // With every other writer gone, the summary is the last line.
  parent->reset();
  outcome.last_error = (*coordinator)->server->last_error();
  coordinator->reset();

  if (outcome.start_error != 0) return FailToStart(name, program, outcome.start_error);
  if (const std::string summary = Summarize(outcome); !summary.empty()) Say(summary);
  // A shell abandons its script on Ctrl-C only if the command died of the signal.
  if (outcome.signal == SIGINT) RaiseWithDefaultAction(SIGINT);
  return ExitCode(outcome);
}

}  // namespace gradcoord::cli
