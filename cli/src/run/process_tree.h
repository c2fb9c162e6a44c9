#pragma once

#include <sys/types.h>

#include <set>

namespace gradcoord::cli {

// The processes that descend from this one, however they detach themselves. The launcher and the
// workers' parent each own one, on their main thread.
class ProcessTree {
 public:
  // Makes this process adopt orphaned descendants. Those that it has already are no part of the
  // tree, and nor are their sessions or its own: a shell's `> >(tee log)` is such a child.
  ProcessTree();

  void Spare(pid_t session) { spared_sessions_.insert(session); }

  // Sends a signal once to each process, and returns whether there was any.
  bool Signal(int number) const;

  // Kills and reaps until nothing is left. After some seconds it gives up, on processes that are
  // another user's or are stuck in the kernel.
  void Kill() const;

 private:
  std::set<pid_t> spared_sessions_;
};

}  // namespace gradcoord::cli
