#pragma once

#include <sys/types.h>

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "gradcoord/core/descriptor.h"
#include "options.h"
#include "run/outcome.h"
#include "run/process_tree.h"

namespace gradcoord::cli {

// The launcher's handle on a small process, named `keeper`, that is the workers' parent. Run owns
// it, and only the main thread uses it.
//
//     launcher (the coordinator and its threads) -> parent -> workers -> their children
//
// It is forked before gRPC starts, so it can fork safely. It decides nothing: it starts the
// workers, and reports each start and each end. And it outlives a launcher that is killed: when
// their socket closes, for whatever reason, it kills all that is below it. If the parent is the one
// killed, the launcher does the same.
class WorkerParent {
 public:
  // The caller must have no other thread.
  static absl::StatusOr<std::unique_ptr<WorkerParent>> Fork(const RunOptions& options,
                                                            const std::string& program,
                                                            int master_port);

  // Kills whatever is left, and returns once it is gone.
  ~WorkerParent();

  // Comes first, and once.
  void StartWorkers(const std::string& address);

  // Waits for a report. First comes each rank's start, whose status is 0 or else an errno, after
  // which no more come. Then come their ends. Returns nothing once the parent has ended, as it does
  // when no process is left below it.
  std::optional<WorkerStatus> Read();
  int fd() const { return socket_.get(); }

  // The workers and all their descendants.
  const ProcessTree& tree() const { return tree_; }

 private:
  WorkerParent(ProcessTree tree, pid_t pid, Descriptor socket)
      : tree_(std::move(tree)), pid_(pid), socket_(std::move(socket)) {}

  const ProcessTree tree_;
  const pid_t pid_;
  Descriptor socket_;
};

}  // namespace gradcoord::cli
