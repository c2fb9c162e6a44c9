#include <cerrno>

#include <poll.h>
#include <algorithm>
#include <chrono>
#include <map>
#include <vector>
#include "coordinator.h"
#include "gradcoord/client/job_name.h"
#include "messages.h"
#include "options.h"
#include "run/master_port.h"
#include "run/outcome.h"
#include "run/program.h"
#include "run/worker_parent.h"
#include "signals.h"

namespace gradcoord::cli {
namespace {

using Clock = std::chrono::steady_clock;

// For what outlives the last worker, such as a pipeline's tail, to finish by itself.
constexpr auto kLinger = std::chrono::milliseconds(250);

// Watches started workers, passes signals on, and decides when they must stop. Run returns when no
// process is left, or when it is time to kill the rest by destroying the parent.
class Supervisor {
 public:
  Supervisor(const RunOptions& options, WorkerParent& parent)
      : options_(options), parent_(parent) {}

  Outcome Run(const Descriptor& signals) {
    // Signals wait meanwhile, so that each reaches every worker.
    while (std::ssize(running_) < options_.workers) {
      const std::optional<WorkerStatus> start = parent_.Read();
      if (!start) return {.parent_lost = true};
      if (start->status != 0) return {.start_error = start->status};
      running_[start->rank] = start->pid;
    }
    while (!done_) {
      std::array<pollfd, 2> inputs = {{{parent_.fd(), POLLIN, 0}, {signals.get(), POLLIN, 0}}};
      poll(inputs.data(), inputs.size(), MillisecondsToWait());
      if (inputs[0].revents != 0) {
        const std::optional<WorkerStatus> end = parent_.Read();
        outcome_.parent_lost = !end && !running_.empty();
        if (!end) break;
        OnExit(*end);
      } else if (inputs[1].revents != 0) {
        OnSignal(ReadSignal(signals));
      } else if (Clock::now() >= deadline_) {
        stopping_ ? GiveUp() : Stop(SIGTERM);
      }
    }
    return outcome_;
  }

 private:
  int MillisecondsToWait() const {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline_ - Clock::now());
    return static_cast<int>(std::clamp<int64_t>(left.count(), 0, 60'000));
  }

  std::vector<int> RunningRanks() const {
    std::vector<int> ranks;
    ranks.reserve(running_.size());
    for (const auto& [rank, pid] : running_) ranks.push_back(rank);
    return ranks;
  }

  void OnExit(const WorkerStatus& worker) {
    running_.erase(worker.rank);
    if (stopping_) return;
    if (worker.status != 0 && tolerated_ < options_.max_failures) {
      ++tolerated_;
      Say(DescribeTolerated(worker, tolerated_, options_.max_failures));
    } else if (worker.status != 0) {
      outcome_.failures.push_back(worker);
      StopWithin(options_.stop_after);
    }
    if (running_.empty()) StopWithin(kLinger);
  }

  void OnSignal(const signalfd_siginfo& info) {
    const int number = static_cast<int>(info.ssi_signo);
    if (number == SIGUSR1 || number == SIGUSR2) {
      for (const auto& [rank, pid] : running_) kill(pid, number);
      return;
    }
    if (number == SIGTSTP) return Suspend();
    // A second Ctrl-C is impatience. Other repeats are echoes: timeout(1) signals both its child
    // and the child's group.
    if (number == outcome_.signal) {
      if (number == SIGINT && info.ssi_code == SI_KERNEL) GiveUp();
      return;
    }
    outcome_.signal = number;
    Stop(number);
  }

  void Suspend() {
    const Clock::time_point start = Clock::now();
    parent_.tree().Signal(SIGSTOP);
    RaiseWithDefaultAction(SIGTSTP);
    parent_.tree().Signal(SIGCONT);
    if (deadline_ != Clock::time_point::max()) deadline_ += Clock::now() - start;
  }

  void StopWithin(Clock::duration time) { deadline_ = std::min(deadline_, Clock::now() + time); }

  void Stop(int signal) {
    // A suspended process cannot act on the signal. This goes first, because a SIGCONT during an
    // exit hangs LeakSanitizer.
    parent_.tree().Signal(SIGCONT);
    parent_.tree().Signal(signal);
    if (stopping_) return;
    stopping_ = true;
    outcome_.stopped = RunningRanks();
    deadline_ = Clock::now() + options_.kill_after;
  }

  void GiveUp() {
    outcome_.killed = RunningRanks();
    done_ = true;
  }

  const RunOptions& options_;
  WorkerParent& parent_;
  std::map<int, pid_t> running_;                           // By rank.
  Clock::time_point deadline_ = Clock::time_point::max();  // To stop; once stopping, to kill.
  int tolerated_ = 0;
  bool stopping_ = false;
  bool done_ = false;
  Outcome outcome_;
};

}  // namespace

int Run(RunOptions options) {
  // Its workers may be told of another coordinator, where they must meet no other run's.
  if (options.job.empty()) options.job = NewJobName({.command = options.command});
  const std::string& name = options.command[0];
  const std::string program = FindProgram(name);
  if (program.empty()) return FailToStart(name, program, ENOENT);

  std::signal(SIGCHLD, SIG_DFL);  // If it were ignored, exit codes would be thrown away.
  const auto signals =
      OpenSignals(std::array{SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1, SIGUSR2, SIGTSTP});
  if (!signals.ok()) return Fail(signals.status());
  const absl::StatusOr<MasterPort> port = ClaimMasterPort();
  if (!port.ok()) return Fail(port.status());
  auto parent = WorkerParent::Fork(options, program, port->number);
  if (!parent.ok()) return Fail(parent.status());
  auto coordinator = Coordinator::Start(options.coordinator);
  if (!coordinator.ok()) return Fail(coordinator.status());
  if ((*coordinator)->http) Say("http on " + (*coordinator)->http->address());

  (*parent)->StartWorkers((*coordinator)->server->address());
  Outcome outcome = Supervisor(options, **parent).Run(*signals);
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
