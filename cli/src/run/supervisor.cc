#include "run/supervisor.h"

#include <poll.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <vector>

#include "messages.h"
#include "signals.h"

namespace gradcoord::cli {
namespace {

using Clock = std::chrono::steady_clock;

// For what outlives the last worker, such as a pipeline's tail, to finish by itself.
constexpr auto kLinger = std::chrono::milliseconds(250);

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

Outcome Supervise(const RunOptions& options, const Descriptor& signals, WorkerParent& parent) {
  return Supervisor(options, parent).Run(signals);
}

}  // namespace gradcoord::cli
