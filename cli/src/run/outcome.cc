#include "run/outcome.h"

#include <sys/wait.h>

#include <algorithm>
#include <map>
#include <span>

#include "absl/strings/str_join.h"
#include "gradcoord/core/text.h"
#include "messages.h"
#include "signals.h"

namespace gradcoord::cli {
namespace {

constexpr int kListedEndings = 4;
constexpr int kExitBySignal = 128;  // A shell adds the signal's number to this.

std::string Ending(int status) {
  if (WIFEXITED(status)) return "exit code " + std::to_string(WEXITSTATUS(status));
  const std::string name = SignalName(WTERMSIG(status));
  const std::string number = "signal " + std::to_string(WTERMSIG(status));
  return name == number ? number : number + " (" + name + ")";
}

// Ranks that ended alike share a clause.
void AddLaterFailures(std::span<const WorkerStatus> failures, std::vector<std::string>& clauses) {
  std::map<std::string, std::vector<int>> by_ending;
  for (const WorkerStatus& failure : failures) {
    by_ending[Ending(failure.status)].push_back(failure.rank);
  }
  int listed = 0;
  size_t unlisted = 0;
  for (auto& [ending, ranks] : by_ending) {
    if (++listed > kListedEndings) {
      unlisted += ranks.size();
      continue;
    }
    std::sort(ranks.begin(), ranks.end());
    clauses.push_back(FormatRanks(ranks) + " followed with " + ending);
  }
  if (unlisted > 0) clauses.push_back(std::to_string(unlisted) + " more failed in other ways");
}

std::string Were(const std::vector<int>& ranks) {
  return FormatRanks(ranks) + (ranks.size() == 1 ? " was " : " were ");
}

}  // namespace

int ExitCode(const Outcome& outcome) {
  if (!outcome.failures.empty()) {
    const int status = outcome.failures[0].status;
    return WIFEXITED(status) ? WEXITSTATUS(status) : kExitBySignal + WTERMSIG(status);
  }
  if (outcome.signal != 0) return kExitBySignal + outcome.signal;
  return outcome.parent_lost ? kExitFailure : 0;
}

std::string DescribeTolerated(const WorkerStatus& worker, int nth, int most) {
  // In an elastic job its rank is not the one that it was started with.
  return "worker " + std::to_string(worker.rank) + " (pid " + std::to_string(worker.pid) +
         ") failed with " + Ending(worker.status) + "; the rest go on (failure " +
         std::to_string(nth) + " of --max-failures " + std::to_string(most) + ")";
}

std::string Summarize(const Outcome& outcome) {
  std::vector<std::string> clauses;
  if (!outcome.failures.empty()) {
    const WorkerStatus& first = outcome.failures[0];
    // The first to exit may only have been the first to hear of another rank's fault.
    const std::optional<Error>& error = outcome.last_error;
    if (error && !error->ranks.empty() &&
        !std::binary_search(error->ranks.begin(), error->ranks.end(), first.rank)) {
      clauses.push_back(std::string("the coordinator's last error, ") + ErrorKindName(error->kind) +
                        ", named " + FormatRanks(error->ranks));
    }
    clauses.push_back("rank " + std::to_string(first.rank) + " (pid " + std::to_string(first.pid) +
                      ") failed" + (outcome.failures.size() > 1 ? " first," : "") + " with " +
                      Ending(first.status));
    AddLaterFailures(std::span(outcome.failures).subspan(1), clauses);
    if (!outcome.stopped.empty()) clauses.push_back(Were(outcome.stopped) + "told to stop");
  } else if (outcome.signal != 0) {
    clauses.push_back("stopped by " + SignalName(outcome.signal));
  }
  if (!outcome.killed.empty()) clauses.push_back(Were(outcome.killed) + "slow to stop, and killed");
  if (outcome.parent_lost) {
    clauses.emplace_back("the workers' parent process was killed, and they with it");
  }
  return absl::StrJoin(clauses, "; ");
}

}  // namespace gradcoord::cli
