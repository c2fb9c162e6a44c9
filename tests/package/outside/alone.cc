// Joins a job with no address, and so hosts its coordinator.

#include <cstdio>

#include "gradcoord/worker/hosting.h"

int main() {
  absl::StatusOr<gradcoord::Job> job = gradcoord::ConnectOrHost({});
  std::puts(gradcoord::Describe(job.ok() ? job->Barrier() : job.status()).c_str());
}
