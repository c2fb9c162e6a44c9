#pragma once

#include <sys/types.h>

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "gradcoord/core/descriptor.h"
#include "options.h"
#include "run/process_tree.h"

namespace gradcoord::cli {

// The launcher's handle on a small process, named `keeper`, that is the workers' parent. Run owns
// it, and only the main thread uses it.
//
//     launcher (the coordinator and its threads) -> parent -> workers -> their children
//
// It is forked before gRPC starts, so it can fork safely. And it outlives a launcher that is
// killed: when their socket closes, for whatever reason, it kills all that is below it. If the
// parent is the one killed, the launcher does the same.
class WorkerParent {
 public:
  struct Event {
    enum Kind { kNotStarted, kEnded } kind = kEnded;
    int rank = 0;
    pid_t pid = 0;
    int value = 0;  // An errno, or a wait status.
  };

  // The caller must have no other thread.
  static absl::StatusOr<std::unique_ptr<WorkerParent>> Fork(const RunOptions& options,
                                                            const std::string& program,
                                                            int master_port);

  // Kills whatever is left, and returns once it is gone.
  ~WorkerParent();

  // Comes first, and once.
  void StartWorkers(const std::string& address);
  void SignalWorkers(int number);
  void SignalAll(int number);  // The workers and all their descendants.

  int fd() const { return socket_.get(); }

  // Waits for an event. Returns nothing once the parent has ended, as it does when no process is
  // left below it.
  std::optional<Event> Read();

 private:
  WorkerParent(ProcessTree tree, pid_t pid, Descriptor socket)
      : tree_(std::move(tree)), pid_(pid), socket_(std::move(socket)) {}

  const ProcessTree tree_;
  const pid_t pid_;
  Descriptor socket_;
};

}  // namespace gradcoord::cli
