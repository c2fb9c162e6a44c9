#include "run/supervisor.h"

#include <poll.h>

#include <algorithm>
#include <chrono>
#include <set>

#include "messages.h"

namespace gradcoord::cli {
namespace {

using Clock = std::chrono::steady_clock;

// For what outlives the last worker, such as a pipeline's tail, to finish by itself.
constexpr auto kLinger = std::chrono::milliseconds(250);

class Supervisor {
 public:
  Supervisor(const RunOptions& options, WorkerParent& parent) : options_(options), parent_(parent) {
    for (int rank = 0; rank < options.workers; ++rank) running_.insert(rank);
  }

  Outcome Run(const SignalReader& signals) {
    while (!done_) {
      std::array<pollfd, 2> inputs = {{{parent_.fd(), POLLIN, 0}, {signals.fd(), POLLIN, 0}}};
      poll(inputs.data(), inputs.size(), MillisecondsToWait());
      if (inputs[0].revents != 0) {
        OnEvent(parent_.Read());
      } else if (inputs[1].revents != 0) {
        OnSignal(signals.Read());
      } else if (Clock::now() >= deadline_) {
        stopping_ ? GiveUp() : Stop(SIGTERM);
      }
    }
    return outcome_;
  }

 private:
  int MillisecondsToWait() const {
    if (deadline_ == Clock::time_point::max()) return -1;
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline_ - Clock::now());
    return static_cast<int>(std::clamp<int64_t>(left.count(), 0, 60'000));
  }

  void OnEvent(const std::optional<WorkerParent::Event>& event) {
    if (!event) {
      outcome_.parent_lost = !running_.empty();
      done_ = true;
    } else if (event->kind == WorkerParent::Event::kNotStarted) {
      outcome_.start_error = event->value;
      done_ = true;
    } else {
      OnExit({event->rank, event->pid, event->value});
    }
  }

  void OnExit(const WorkerExit& worker) {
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
    if (number == SIGUSR1 || number == SIGUSR2) return parent_.SignalWorkers(number);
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
    parent_.SignalAll(SIGSTOP);
    RaiseWithDefaultAction(SIGTSTP);
    parent_.SignalAll(SIGCONT);
    if (deadline_ != Clock::time_point::max()) deadline_ += Clock::now() - start;
  }

  void StopWithin(Clock::duration time) { deadline_ = std::min(deadline_, Clock::now() + time); }

  void Stop(int signal) {
    // A suspended process cannot act on the signal. This goes first, because a SIGCONT during an
    // exit hangs LeakSanitizer.
    parent_.SignalAll(SIGCONT);
    parent_.SignalAll(signal);
    if (stopping_) return;
    stopping_ = true;
    outcome_.stopped.assign(running_.begin(), running_.end());
    deadline_ = Clock::now() + options_.kill_after;
  }

  void GiveUp() {
    outcome_.killed.assign(running_.begin(), running_.end());
    done_ = true;
  }

  const RunOptions& options_;
  WorkerParent& parent_;
  std::set<int> running_;
  Clock::time_point deadline_ = Clock::time_point::max();  // To stop; once stopping, to kill.
  int tolerated_ = 0;
  bool stopping_ = false;
  bool done_ = false;
  Outcome outcome_;
};

}  // namespace

Outcome Supervise(const RunOptions& options, const SignalReader& signals, WorkerParent& parent) {
  return Supervisor(options, parent).Run(signals);
}

}  // namespace gradcoord::cli
