#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <vector>

#include "gradcoord/core/error.h"

// How a run ended, as an exit code and in words. These are plain values, which Supervise fills in.
namespace gradcoord::cli {

// Of a worker that has ended, or has just been started.
struct WorkerStatus {
  int rank = 0;
  pid_t pid = 0;
  int status = 0;  // As waitpid gives it, or the errno of the start.
};

// How a run ended.
struct Outcome {
  int start_error = 0;                 // An errno, if a worker could not be started.
  std::vector<WorkerStatus> failures;  // Before anyone was told to stop, earliest first.
  int signal = 0;                      // What the launcher was stopped by, if anything.
  std::vector<int> stopped;            // Ranks that were running when they were told to stop.
  std::vector<int> killed;             // Those of them that did not stop in time.
  bool parent_lost = false;
  std::optional<Error> last_error;  // The coordinator's.
};

int ExitCode(const Outcome& outcome);

// Of the `nth` failure that --max-failures lets pass.
std::string DescribeTolerated(const WorkerStatus& worker, int nth, int most);

// One line, however many workers there are. Empty if all went well.
std::string Summarize(const Outcome& outcome);

}  // namespace gradcoord::cli
