// Elastic data-parallel training on libtorch. Run it as:
//
//   gradcoord run -n 3 --max-failures 1 -- build/train STEPS MIN_WORKERS MAX_WORKERS

#include <ATen/Parallel.h>

#include <atomic>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "engine.h"
#include "gradcoord/worker/agreement.h"
#include "gradcoord/worker/job.h"
#include "model.h"

namespace {

constexpr double kMaxNorm = 0.5;

// Of a contiguous float32 tensor. On a GPU a null stream is the default one, which torch uses too.
gradcoord::TensorView View(const at::Tensor& tensor) {
  gradcoord::TensorView view = {tensor.data_ptr<float>(), tensor.numel()};
  if (tensor.is_cuda()) view.device = {gradcoord::DeviceType::kCuda, tensor.device().index()};
  return view;
}

// For calls that are not rounds, and fail only if this program has a bug.
void Check(const absl::Status& status) {
  if (!status.ok()) throw std::logic_error(gradcoord::Describe(status));
}

// Sums the gradients over the ranks, in one collective.
void SumGradients(Engine& engine, const std::vector<at::Tensor>& parameters) {
  std::vector<at::Tensor> parts;
  parts.reserve(parameters.size());
  for (const at::Tensor& parameter : parameters) parts.push_back(parameter.grad().flatten());
  const at::Tensor buffer = at::cat(parts);
  engine.Sum(buffer);
  int64_t first = 0;
  for (const at::Tensor& parameter : parameters) {
    parameter.grad().copy_(buffer.narrow(0, first, parameter.numel()).view_as(parameter));
    first += parameter.numel();
  }
}

// Takes steps until all are done, the members are to change, or something fails.
absl::Status Train(gradcoord::Job& job, Engine& engine, State& state, int64_t steps) {
  const auto parameters = state.model.named_parameters();
  std::vector<gradcoord::Shard> shards;
  for (const auto& each : parameters) {
    shards.push_back(
        {.name = each.key(), .shape = each->sizes().vec(), .replicas = job.world_size()});
  }
  absl::StatusOr<gradcoord::Layout> layout = job.Declare(std::move(shards));
  if (!layout.ok()) return layout.status();
  layout->ExpectIdenticalCopies();
  const auto balance = layout->CheckBalance();
  Check(balance.status());

  while (state.step < steps && !job.ending()) {
    job.SetStep(state.step + 1);
    job.SetPhase(gradcoord::Phase::kForward);
    const Batch batch = MakeBatch(state.step, job.rank(), job.world_size(), state.device);
    const int64_t tokens = (batch.targets != kPadding).sum().item<int64_t>();
    const at::Tensor loss_sum = state.model.LossSum(batch);
    job.SetPhase(gradcoord::Phase::kBackward);
    state.optimizer.zero_grad();
    loss_sum.backward();

    // With these noted, the step fails unless the engine really delivers their sum.
    for (const auto& each : parameters) Check((*balance)->Add(each.key(), View(each->grad())));
    SumGradients(engine, parameters.values());

    // One round totals the loss, and divides and clips the gradients in place. It also commits the
    // step: either all survivors get a result, or none does and no state has changed.
    std::vector<gradcoord::Gradient> gradients;
    for (const auto& each : parameters) gradients.push_back({each.key(), View(each->grad())});
    const absl::StatusOr<gradcoord::StepResult> result = layout->FinishStep(
        gradients, {.loss_sum = loss_sum.item<double>(), .weight = static_cast<double>(tokens)},
        {.max_norm = kMaxNorm, .step = state.step + 1});
    if (!result.ok()) return result.status();

    job.SetPhase(gradcoord::Phase::kOptimizer);
    if (result->ok()) state.optimizer.step();
    ++state.step;
    job.SetPhase(gradcoord::Phase::kOther);
    std::printf("step %" PRId64 ", rank %d of %d: %" PRId64 " of %g tokens, loss %.8f, norm %.8f\n",
                state.step, job.rank(), job.world_size(), tokens, result->weight, result->loss,
                result->norm);
  }
  return absl::OkStatus();
}

// One process's way through the job's epochs. Only the state outlives an epoch.
class Worker {
 public:
  Worker(int64_t steps, at::Device device) : steps_(steps), device_(device) {}

  absl::Status Run(gradcoord::JobOptions options) {
    options.on_failure = [this](const gradcoord::Error&) { job_failed_ = true; };
    absl::StatusOr<gradcoord::Job> job = gradcoord::Connect(std::move(options));
    if (!job.ok()) return job.status();
    while (true) {
      absl::Status status = RunEpoch(*job);
      if (status.ok() && state_ && state_->step == steps_) {
        job->MarkFinished();
        return status;
      }
      if (!status.ok() && !Outlives(*job, *gradcoord::ErrorOf(status))) {
        job->CloseAfter("failed: " + gradcoord::Describe(status));
        return status;
      }
      status = job->Rejoin(state_ ? std::optional<uint64_t>(state_->step) : std::nullopt);
      if (!status.ok()) return status;
    }
  }

 private:
  absl::Status RunEpoch(gradcoord::Job& job) {
    job_failed_ = false;  // If this epoch has failed already, its first round says so.
    is_training_ = false;
    // The holders have the newest state, and are the first ranks. Any other state is stale.
    const int holders = std::ssize(job.holders());
    if (job.rank() >= holders) state_.reset();
    if (holders == 0) {  // This is where to load a checkpoint, if you keep any.
      if (absl::Status status = job.CheckFreshStart(); !status.ok()) return status;
      at::manual_seed(0);
      if (job.rank() == 0) state_.emplace(device_);
    }
    const std::string device = at::DeviceTypeName(device_.type());
    const std::string settings = absl::StrCat(steps_, " steps on ", device);
    if (absl::Status status = gradcoord::MatchRankZero(job, settings); !status.ok()) return status;
    if (job.ending()) return absl::OkStatus();
    at::set_num_threads(job.threads());

    Engine engine(job, device_, job_failed_);
    try {
      engine.Connect();
      if (holders < job.world_size()) {
        const std::string bytes = engine.ShareFromRankZero(job.rank() == 0 ? state_->Save() : "");
        if (!state_) state_.emplace(device_).Load(bytes);
      }
      if (job.rank() == 0) {
        std::fprintf(stderr, "epoch %" PRIu64 ": world size %d, on %s, after step %" PRId64 "\n",
                     job.epoch(), job.world_size(), device.c_str(), state_->step);
      }
      is_training_ = true;
      survival_.NoteRestored();
      return Train(job, engine, *state_, steps_);
    } catch (const EngineError& error) {
      // This takes the place of the round that was next, and returns the cause of the symptom. Any
      // other exception ends the process, since it may have left the state half changed.
      return job.Abort(error.what(), gradcoord::FailureSource::kEngine);
    }
  }

  // A worker goes on unless the fault is its own, or the program's.
  bool Outlives(gradcoord::Job& job, const gradcoord::Error& error) {
    const auto verdict = survival_.Judge(job, error, error.ranks, state_ && !is_training_,
                                         /*told_to_leave=*/[] { return false; });
    if (verdict.goes_on && verdict.reports) {
      std::fprintf(stderr, "going on after: %s\n", verdict.cause.value_or(error).message.c_str());
    }
    return verdict.goes_on;
  }

  const int64_t steps_;
  const at::Device device_;
  std::optional<State> state_;
  bool is_training_ = false;
  gradcoord::Survival survival_;
  std::atomic<bool> job_failed_ = false;  // Set on the connection's thread.
};

absl::Status Main(int argc, char** argv) {
  absl::StatusOr<gradcoord::JobOptions> options = gradcoord::OptionsFromEnvironment();
  if (!options.ok()) return options.status();
  int64_t steps = 0;
  if (argc != 4 || !absl::SimpleAtoi(argv[1], &steps) ||
      !absl::SimpleAtoi(argv[2], &options->min_workers) ||
      !absl::SimpleAtoi(argv[3], &options->max_workers) || steps < 1 || options->min_workers < 1) {
    return absl::InvalidArgumentError("usage: train STEPS MIN_WORKERS MAX_WORKERS, each from 1");
  }
  options->patient = true;     // A spare waits for as long as it takes.
  options->resumable = false;  // There are no checkpoints.
  options->on_waiting = [](const std::string& why) { std::fprintf(stderr, "%s\n", why.c_str()); };

  const absl::StatusOr<std::optional<int>> local_rank = gradcoord::LocalRankFromEnvironment();
  if (!local_rank.ok()) return local_rank.status();
  return Worker(steps, Engine::PrepareProcess(local_rank->value_or(0))).Run(*std::move(options));
}

}  // namespace

int main(int argc, char** argv) {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  absl::Status status;
  try {
    status = Main(argc, argv);
  } catch (const std::exception& error) {
    status = absl::InternalError(error.what());
  }
  if (!status.ok()) std::fprintf(stderr, "%s\n", gradcoord::Describe(status).c_str());
  const std::optional<gradcoord::Error> error = gradcoord::ErrorOf(status);
  const bool was_not_needed = error && error->kind == gradcoord::ErrorKind::kFinished;
  // Threads that the engine left behind must not meet torch's static destructors.
  std::quick_exit(status.ok() || was_not_needed ? 0 : 1);
}
