#include "signals.h"

#include <atomic>
#include <csignal>

namespace gradcoord::trainer {
namespace {

std::atomic<int> caught = 0;
static_assert(std::atomic<int>::is_always_lock_free);

void Catch(int number, unsigned flags) {
  struct sigaction action {};
  if (sigaction(number, nullptr, &action) != 0 || action.sa_handler == SIG_IGN) return;
  action.sa_handler = [](int received) { caught = received; };
  action.sa_flags = static_cast<int>(SA_RESTART | flags);
  sigaction(number, &action, nullptr);
}

}  // namespace

void CatchStopSignals() {
  Catch(SIGTERM, 0);  // A scheduler and a launcher may each send one.
  Catch(SIGHUP, 0);
  Catch(SIGINT, SA_RESETHAND);
}

std::optional<int> CaughtSignal() {
  const int number = caught;
  return number == 0 ? std::nullopt : std::optional(number);
}

}  // namespace gradcoord::trainer
