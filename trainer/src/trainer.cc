#include "trainer.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <string>
#include <utility>

#include "failure.h"
#include "gradcoord/client/options.h"

namespace gradcoord::trainer {
namespace {

// The accumulator sums the whole model's gradient as one tensor, and the engine cuts it up.
constexpr char kWholeModel[] = "model";

std::span<float> FloatsOf(const TensorView& view) {
  return {static_cast<float*>(view.data), static_cast<size_t>(view.size)};
}

template <typename Call>
auto InEngine(Job& job, std::string_view name, const Call& call) {
  const EngineCall waiting = job.InEngine(name);
  return call();
}

}  // namespace

Trainer::Trainer(Job& job, const Worker& worker, const Sharding& sharding)
    : job_(job),
      worker_(worker),
      settings_(worker.flags.settings),
      processor_(worker.model.processor()),
      sharding_(sharding),
      engine_(sharding),
      gradient_(sharding.slice_size()),
      whole_values_(sharding.whole_size()),
      placed_values_(processor_.Allocate(sharding.whole_size())),
      whole_gradient_(processor_.Allocate(sharding.whole_size())) {}

absl::Status Trainer::Connect(const std::stop_token& failure, int64_t next_step) {
  // The model's products are too small to gain from threads, and OpenBLAS's spin while they wait,
  // which on a busy machine costs several times the work.
  SetMatrixThreads(Variable("GRADCOORD_THREADS").empty() ? 1 : job_.threads());
  const absl::StatusOr<Endpoint> endpoint = job_.FindEndpoint();
  if (!endpoint.ok()) {
    // Final even if the epoch has ended meanwhile, since the next would go the same way.
    AbortJob(job_, endpoint.status()).IgnoreError();
    return Final(endpoint.status());
  }
  const std::chrono::milliseconds timeout = worker_.flags.timeout;
  const KeyStore keys = {std::bind_front(&Job::SetKey, &job_),
                         [&](const std::string& key) { return job_.GetKey(key, timeout); }};
  const absl::Status connected = engine_.Connect({keys, endpoint->ip, timeout, failure});
  if (!connected.ok()) return AbortJob(job_, connected);

  // This is also the round that the engine needs before its first use.
  absl::StatusOr<Layout> layout = job_.Declare(sharding_.shards());
  if (!layout.ok()) return layout.status();
  balance_ = *layout->CheckBalance();  // The default options cannot be wrong.
  absl::StatusOr<Accumulator> accumulator =
      Accumulator::Create(*layout,
                          {.steps = settings_.microbatches,
                           .settings = {.max_norm = settings_.max_norm, .step = next_step},
                           .place = [this](std::string_view) { return processor_.place(); }},
                          TensorReduction{{{kWholeModel, sharding_.whole_size()}},
                                          std::bind_front(&Trainer::Reduce, this)});
  if (!accumulator.ok()) return FailJob(job_, accumulator.status());
  accumulator_ = *std::move(accumulator);
  return absl::OkStatus();
}

absl::StatusOr<TrainingState> Trainer::Assemble(const StateSummary& summary,
                                                const HeldState* given) {
  TrainingState whole = {summary.record.step, summary.updates};
  for (size_t i = 0; i < whole.arrays.size(); ++i) {
    whole.arrays[i].resize(sharding_.whole_size());
    if (given != nullptr) {
      const Sharding old(worker_.model.parameters(), {0, given->offer.shard_world});
      old.Put(given->state.arrays[i], given->offer.shard_rank, whole.arrays[i]);
    }
    const absl::Status merged =
        InEngine(job_, "merge", [&] { return engine_.Merge(whole.arrays[i]); });
    if (!merged.ok()) return AbortJob(job_, merged);
  }
  return whole;
}

void Trainer::Start(const TrainingState& whole) {
  state_ = {whole.step, whole.updates};
  for (size_t i = 0; i < whole.arrays.size(); ++i) {
    state_.arrays[i].resize(sharding_.slice_size());
    sharding_.Take(whole.arrays[i], sharding_.placement().shard_rank(), state_.arrays[i]);
  }
}

// Nothing is divided here: the batch's weight is not known until the last microbatch has brought
// on Reduce, and then the step's one round.
absl::StatusOr<WindowResult> Trainer::Measure(bool wants_stop) {
  job_.SetStep(state_.step + 1);
  job_.SetPhase(Phase::kData);
  if (absl::Status status = GatherValues(); !status.ok()) return status;
  stopping_ = wants_stop;
  const std::vector<std::string_view> share = NextShare();
  absl::StatusOr<std::optional<WindowResult>> window;
  for (const Documents microbatch : SplitMicrobatches(share, settings_.microbatches, job_.rank(),
                                                      settings_.seed, state_.step + 1)) {
    NamedTensor gradient = {kWholeModel};
    LossTotals loss;
    if (!microbatch.empty()) {
      loss = Backpropagate(microbatch);
      gradient.values = ViewOf(whole_gradient_.elements);
      gradient.values->device = processor_.place().device;
    }
    if (absl::Status status = processor_.status(); !status.ok()) return AbortJob(job_, status);
    window = accumulator_->StepTotals({&gradient, 1}, loss);
    if (!window.ok()) return window.status();
  }
  return std::move(window)->value();
}

absl::Status Trainer::Advance(const WindowResult& window) {
  job_.SetPhase(Phase::kOptimizer);
  if (window.finite) {
    for (size_t i = 0; i < window.gradients.size(); ++i) {
      const auto mean = processor_.Read(FloatsOf(*window.gradients[i].values));
      if (!mean.ok()) return AbortJob(job_, mean.status());
      std::copy(mean->begin(), mean->end(), sharding_.ShardOf(std::span(gradient_), i).begin());
    }
    AdamWUpdate(state_, gradient_, ScheduledRate(settings_.learning_rate, state_.step + 1));
  }
  ++state_.step;
  job_.SetPhase(Phase::kOther);
  return absl::OkStatus();
}

absl::StatusOr<bool> Trainer::Probe() {
  if (absl::Status status = GatherValues(); !status.ok()) return status;
  Backpropagate(NextShare());
  const absl::StatusOr<std::span<const float>> whole = processor_.Read(whole_gradient_.elements);
  const absl::Status reduced =
      whole.ok()
          ? InEngine(job_, "reduce", [&] { return engine_.Reduce(*whole, gradient_).status(); })
          : whole.status();
  if (!reduced.ok()) return AbortJob(job_, reduced);
  const bool finite =
      std::all_of(gradient_.begin(), gradient_.end(), [](float x) { return std::isfinite(x); });
  const auto least = job_.AllReduce(std::array{finite ? 1.0 : 0.0}, Reduction::kMin, "finite");
  if (!least.ok()) return least.status();
  return least->front() != 0;
}

absl::Status Trainer::GatherValues() {
  const absl::Status gathered =
      InEngine(job_, "gather", [&] { return engine_.Gather(state_.values(), whole_values_); });
  if (!gathered.ok()) return AbortJob(job_, gathered);
  processor_.Write(whole_values_, placed_values_.elements);
  return absl::OkStatus();
}

std::vector<std::string_view> Trainer::NextShare() const {
  const std::vector<std::string_view> documents =
      DrawDocuments(worker_.corpus, settings_.batch, settings_.seed, state_.step + 1);
  const auto share =
      Deal(documents, job_.rank(), job_.world_size(), settings_.seed, state_.step + 1);
  return {share.begin(), share.end()};
}

// Leaves the gradient of the documents' summed loss in whole_gradient_.
LossTotals Trainer::Backpropagate(Documents documents) {
  job_.SetPhase(Phase::kBackward);  // The model runs both passes in one call.
  processor_.Zero(whole_gradient_.elements);
  return worker_.model.Backpropagate(documents, placed_values_.elements, whole_gradient_.elements);
}

absl::Status Trainer::Reduce(std::span<const TensorView> local,
                             std::span<const TensorView> shards) {
  const absl::StatusOr<std::span<const float>> whole = processor_.Read(FloatsOf(local.front()));
  if (!whole.ok()) return whole.status();
  TensorView rest = {const_cast<float*>(whole->data()), std::ssize(*whole)};
  for (const Shard& shard : sharding_.shards()) {
    const int64_t size = TotalElements(shard);
    const absl::Status added = balance_->Add(shard.name, kernels::Part(rest, 0, size));
    if (!added.ok()) return added;
    rest = kernels::Part(rest, size, rest.size);
  }
  const absl::StatusOr<bool> stop =
      InEngine(job_, "reduce", [&] { return engine_.Reduce(*whole, gradient_, stopping_); });
  if (!stop.ok()) return stop.status();
  stopping_ = *stop;
  for (size_t i = 0; i < shards.size(); ++i) {
    processor_.Write(sharding_.ShardOf(std::span(gradient_), i), FloatsOf(shards[i]));
  }
  return processor_.status();
}

}  // namespace gradcoord::trainer
