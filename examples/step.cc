// One coordinated step. Run it as: gradcoord run -n 2 -- build/bin/gradcoord-example-step

#include <cstdio>
#include <vector>

#include "gradcoord/worker/job.h"

namespace {

absl::Status Step() {
  absl::StatusOr<gradcoord::JobOptions> options = gradcoord::OptionsFromEnvironment();
  if (!options.ok()) return options.status();
  absl::StatusOr<gradcoord::Job> job = gradcoord::Connect(*options);
  if (!job.ok()) return job.status();

  // "w" is split over the ranks, and every rank has a copy of "bias".
  const std::vector<gradcoord::Shard> shards = {
      {.name = "w", .shape = {3, 3}, .shard_rank = job->rank(), .shard_world = job->world_size()},
      {.name = "bias", .shape = {1}, .replicas = job->world_size()}};
  absl::StatusOr<gradcoord::Layout> layout = job->Declare(shards);
  if (!layout.ok()) return layout.status();

  // Stand-ins for gradients that a tensor engine has summed over all ranks' tokens.
  std::vector<float> w(gradcoord::Slots(shards[0]), 10);
  std::vector<float> bias = {40};
  const gradcoord::Gradient gradients[] = {{"w", gradcoord::ViewOf(w)},
                                           {"bias", gradcoord::ViewOf(bias)}};
  const gradcoord::LocalLoss loss =
      job->rank() == 0 ? gradcoord::LocalLoss{.loss_sum = 25, .weight = 10, .count = 10}
                       : gradcoord::LocalLoss{};  // No tokens here.

  const absl::StatusOr<gradcoord::StepResult> result =
      layout->FinishStep(gradients, loss, {.max_norm = 1.0});
  if (!result.ok()) return result.status();
  std::printf("rank %d: loss %g, norm %g, bias gradient %g\n", job->rank(), result->loss,
              result->norm, bias[0]);
  return absl::OkStatus();
}

}  // namespace

int main() {
  const absl::Status status = Step();
  if (!status.ok()) std::fprintf(stderr, "%s\n", gradcoord::Describe(status).c_str());
  return status.ok() ? 0 : 1;
}
