// Usage: host DIRECTORY. Hosts a coordinator on that store, joins it, and completes one loss.

#include <cstdio>
#include <utility>

#include "gradcoord/server/directory_store.h"
#include "gradcoord/server/server.h"
#include "gradcoord/worker/cross_entropy.h"
#include "gradcoord/worker/job.h"

namespace {

absl::Status Host(const char* directory) {
  auto store = gradcoord::server::OpenDirectoryStore(directory);
  if (!store.ok()) return store.status();
  const auto server = gradcoord::server::Server::Start("127.0.0.1:0", {},
                                                       {.log = false, .store = *std::move(store)});
  if (!server.ok()) return server.status();
  auto job = gradcoord::Connect({.address = (*server)->address(), .rank = 0, .world_size = 1});
  if (!job.ok()) return job.status();

  // Two classes with equal logits: the loss is ln 2.
  const double hidden[] = {1};
  const double weight[] = {3, 3};
  const int64_t labels[] = {1};
  gradcoord::CausalCrossEntropy<double> cross_entropy;
  const auto terms = cross_entropy.Forward({.hidden = hidden, .weight = weight, .width = 1},
                                           {.labels = labels, .shift = false});
  if (!terms.ok()) return terms.status();
  const auto loss = job->CompleteLoss(*terms);
  if (!loss.ok()) return loss.status();
  std::printf("loss %.6f\n", loss->global_mean);
  return absl::OkStatus();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  const absl::Status status = Host(argv[1]);
  if (!status.ok()) std::fprintf(stderr, "%s\n", gradcoord::Describe(status).c_str());
  return status.ok() ? 0 : 1;
}
