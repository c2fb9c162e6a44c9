// A worker that takes all its options from the environment. It sums a 1 over its job for each line
// of its input. With an argument it only says which rank it would be.

#include <iostream>
#include <string>
#include <vector>

#include "gradcoord/client/status.h"
#include "gradcoord/proto/abseil_log.h"
#include "gradcoord/worker/job.h"

namespace gradcoord {
namespace {

absl::Status Run(bool joins) {
  absl::StatusOr<JobOptions> options = OptionsFromEnvironment();
  if (!options.ok()) return options.status();
  std::cout << "rank " << options->rank << " of " << options->world_size << '\n' << std::flush;
  if (!joins) return absl::OkStatus();
  options->timeout = std::chrono::hours(1);  // So that only a prompt refusal passes a test.
  absl::StatusOr<Job> job = Connect(*std::move(options));
  if (!job.ok()) return job.status();
  std::cout << "joined" << '\n' << std::flush;
  for (std::string line; std::getline(std::cin, line);) {
    const auto sum = job->AllReduce(std::vector{1.0}, Reduction::kSum);
    if (!sum.ok()) return sum.status();
    std::cout << line << ": " << (*sum)[0] << " in epoch " << job->epoch() << '\n' << std::flush;
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace gradcoord

int main(int argc, char** /*argv*/) {
  gradcoord::proto::QuietAbseilLog();
  const absl::Status status = gradcoord::Run(argc == 1);
  if (!status.ok()) std::cerr << gradcoord::Describe(status) << '\n' << std::flush;
  return status.ok() ? 0 : 1;
}
