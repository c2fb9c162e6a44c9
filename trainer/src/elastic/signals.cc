#include "elastic/signals.h"

#include <atomic>
#include <csignal>
#include <utility>

namespace gradcoord::trainer {
namespace {

std::atomic<int> caught = 0;
static_assert(std::atomic<int>::is_always_lock_free);

bool catching = false;

void Handle(int number, void (*handler)(int), unsigned flags = 0) {
  struct sigaction action {};
  if (sigaction(number, nullptr, &action) != 0 || action.sa_handler == SIG_IGN) return;
  action.sa_handler = handler;
  action.sa_flags = static_cast<int>(SA_RESTART | flags);
  sigaction(number, &action, nullptr);
}

void Note(int number) { caught = number; }

}  // namespace

bool CatchStopSignals() {
  if (std::exchange(catching, true)) return false;
  Handle(SIGTERM, Note);  // A scheduler and a launcher may each send one.
  Handle(SIGHUP, Note);
  Handle(SIGINT, Note, SA_RESETHAND);
  return true;
}

void ReleaseStopSignals() {
  catching = false;
  for (const int number : {SIGTERM, SIGHUP, SIGINT}) Handle(number, SIG_DFL);
  if (caught != 0) std::raise(caught);
}

int CaughtSignal() { return caught; }

}  // namespace gradcoord::trainer
