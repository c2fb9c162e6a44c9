#include "train.h"

#include <algorithm>
#include <cstdlib>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "checkpointer.h"
#include "gradcoord/trainer/adamw.h"
#include "gradcoord/trainer/batch.h"
#include "gradcoord/trainer/engine.h"
#include "gradcoord/trainer/model.h"
#include "gradcoord/trainer/sharding.h"
#include "gradcoord/worker/accumulator.h"

namespace gradcoord::trainer {
namespace {

// The accumulator sums the whole model's gradient as one tensor, and the engine cuts it up.
constexpr char kWholeModel[] = "model";

// A skip leaves the parameters as they were, so a few in a row show that they are at fault.
constexpr int kMaxSkipsInARow = 3;

// Fails the job for every rank, and returns the coordinator's account. An engine error is usually
// the symptom of another rank's death, and only the coordinator knows whose.
absl::Status AbortJob(Job& job, const absl::Status& cause) {
  return job.Abort(std::string{cause.message()});
}

absl::Status CheckAgreement(Job& job, uint64_t fingerprint, const Settings& settings) {
  const auto ranks = job.AllGather(EncodeSettings(settings, fingerprint), "settings");
  if (!ranks.ok()) return ranks.status();
  if (const auto problem = FindDisagreement(*ranks)) return absl::InvalidArgumentError(*problem);
  return absl::OkStatus();
}

absl::StatusOr<Engine> ConnectEngine(Job& job, const Sharding& sharding,
                                     const TrainOptions& options) {
  KeyStore keys = {
      .set = [&](const std::string& key,
                 const std::string& value) { return job.SetKey(key, value); },
      .get = [&](const std::string& key) { return job.GetKey(key, options.timeout); },
  };
  return Engine::Connect(sharding,
                         {std::move(keys), job.local_address(), options.timeout, options.failure});
}

// The model's products are too small to gain from threads, and OpenBLAS's spin while they wait,
// which on a busy machine costs several times the work.
int MatrixThreads(const Job& job) {
  const char* asked = std::getenv("GRADCOORD_THREADS");
  return asked != nullptr && *asked != '\0' ? job.threads() : 1;
}

// One rank's share of the training, for one epoch.
class Trainer {
 public:
  Trainer(Job& job, const Corpus& corpus, const TrainOptions& options, Model<float>& model,
          const Sharding& sharding, Engine engine, TrainingState state)
      : job_(job),
        corpus_(corpus),
        options_(options),
        model_(model),
        processor_(model.processor()),
        sharding_(sharding),
        engine_(std::move(engine)),
        step_(state.step),
        values_(std::move(state.values)),
        optimizer_(std::move(state.optimizer)),
        gradient_(values_.size()),
        whole_values_(model_.size()),
        placed_values_(processor_.Allocate(model_.size())),
        whole_gradient_(processor_.Allocate(model_.size())) {}
  Trainer(const Trainer&) = delete;  // The accumulator points back at it.

  // This is also the round that the engine needs before its first use.
  absl::Status Declare() {
    const absl::StatusOr<Layout> layout = job_.Declare(sharding_.shards());
    if (!layout.ok()) return layout.status();
    const Settings& settings = options_.settings;
    absl::StatusOr<Accumulator> accumulator = Accumulator::Create(
        *layout,
        {.steps = settings.microbatches,
         .settings = {.max_norm = settings.max_norm, .step = step_ + 1},
         .place = [this](std::string_view) { return processor_.place(); }},
        TensorReduction{{{kWholeModel, model_.size()}}, std::bind_front(&Trainer::Reduce, this)});
    if (!accumulator.ok()) return AbortJob(job_, accumulator.status());
    accumulator_ = *std::move(accumulator);
    return absl::OkStatus();
  }

  // The next step's loss and gradient. The state stays as it is.
  absl::StatusOr<WindowResult> Measure() {
    if (absl::Status status = engine_.Gather(values_, whole_values_); !status.ok()) {
      return AbortJob(job_, status);
    }
    processor_.Write(whole_values_, placed_values_.elements);
    return FillWindow(step_ + 1);
  }

  // Takes the step that was last measured.
  absl::Status Advance(const WindowResult& window) {
    ++step_;
    return window.finite ? Update(window.gradients) : absl::OkStatus();
  }

  int64_t step() const { return step_; }
  bool stopping() const { return stopping_; }  // The same on every rank.
  TrainingState state() const { return {step_, values_, optimizer_.state()}; }

 private:
  // Nothing is divided here: the batch's weight is not known until the last microbatch has brought
  // on Reduce, and then the step's one round.
  absl::StatusOr<WindowResult> FillWindow(int64_t step) {
    const Settings& settings = options_.settings;
    const std::vector<size_t> documents =
        DrawDocuments(corpus_.size(), settings.batch, settings.seed, step);
    const auto share = Deal(documents, job_.rank(), job_.world_size(), settings.seed, step);
    absl::StatusOr<std::optional<WindowResult>> window;
    for (const std::span<const size_t> microbatch :
         SplitMicrobatches(share, settings.microbatches, job_.rank(), settings.seed, step)) {
      NamedTensor gradient = {kWholeModel};
      LossTotals loss;
      if (!microbatch.empty()) {
        processor_.Zero(whole_gradient_.elements);
        loss = model_.Backpropagate(PackDocuments(corpus_, microbatch), placed_values_.elements,
                                    whole_gradient_.elements);
        gradient.values = ViewOf(whole_gradient_.elements);
        gradient.values->device = processor_.place().device;
      }
      if (absl::Status status = processor_.status(); !status.ok()) return AbortJob(job_, status);
      window = accumulator_->StepTotals({&gradient, 1}, loss);
      if (!window.ok()) return window.status();
    }
    return std::move(window)->value();
  }

  absl::Status Reduce(std::span<const TensorView> local, std::span<const TensorView> shards) {
    const absl::StatusOr<std::span<const float>> whole = processor_.Read(FloatsOf(local.front()));
    if (!whole.ok()) return whole.status();
    const absl::StatusOr<bool> stop = engine_.Reduce(*whole, gradient_, options_.wants_stop());
    if (!stop.ok()) return stop.status();
    stopping_ = *stop;
    for (size_t i = 0; i < shards.size(); ++i) {
      processor_.Write(sharding_.ShardOf(gradient_, i), FloatsOf(shards[i]));
    }
    return processor_.status();
  }

  // `shards` hold the clipped mean.
  absl::Status Update(std::span<const NamedTensor> shards) {
    for (size_t i = 0; i < shards.size(); ++i) {
      const auto mean = processor_.Read(FloatsOf(*shards[i].values));
      if (!mean.ok()) return AbortJob(job_, mean.status());
      std::copy(mean->begin(), mean->end(), sharding_.ShardOf(gradient_, i).begin());
    }
    optimizer_.Update(gradient_, ScheduledRate(options_.settings.learning_rate, step_), values_);
    return absl::OkStatus();
  }

  static std::span<float> FloatsOf(const TensorView& view) {
    return {static_cast<float*>(view.data), static_cast<size_t>(view.size)};
  }

  Job& job_;
  const Corpus& corpus_;
  const TrainOptions& options_;
  Model<float>& model_;
  Processor<float>& processor_;
  const Sharding& sharding_;
  Engine engine_;
  std::optional<Accumulator> accumulator_;
  bool stopping_ = false;

  // All that lasts from one step to the next: its number, and this rank's slice.
  int64_t step_;
  std::vector<float> values_;
  AdamW optimizer_;

  std::vector<float> gradient_;  // This rank's slice.
  std::vector<float> whole_values_;
  Buffer<float> placed_values_;  // The same, in the processor's memory.
  Buffer<float> whole_gradient_;
};

absl::Status Diverged(int64_t last_update) {
  return absl::OutOfRangeError(
      absl::StrCat("the run diverged at step ", last_update + 1,
                   ", whose gradient is not finite. Start again with a lower --learning-rate"));
}

// A state is known to be usable only once it has given a finite gradient. So each is saved after
// the next step is measured, and the last one gets a measurement of its own.
absl::Status RunSteps(Job& job, Trainer& trainer, std::optional<Checkpointer>& checkpointer,
                      const TrainOptions& options) {
  int64_t last_update = trainer.step();
  bool diverged = false;
  bool save_due = false;
  for (bool last = false; !diverged && (!last || save_due);) {
    const absl::StatusOr<WindowResult> window = trainer.Measure();
    if (!window.ok()) return window.status();
    if (save_due && window->finite && last_update == trainer.step()) {
      if (absl::Status saved = checkpointer->Save(trainer.state()); !saved.ok()) return saved;
      save_due = false;
    }
    if (last) {
      diverged = !window->finite;
      break;
    }
    if (absl::Status status = trainer.Advance(*window); !status.ok()) return status;
    // Before its checkpoint, so that a crash can repeat a step in the log but never skip one.
    absl::Status reported =
        options.on_step({trainer.step(), job.world_size(), job.epoch(), StepResult{*window}});
    if (!reported.ok()) {
      AbortJob(job, reported).IgnoreError();  // This rank knows the cause better.
      return reported;
    }
    if (window->finite) last_update = trainer.step();
    last = trainer.step() == options.settings.steps || trainer.stopping();
    diverged = trainer.step() - last_update >= (last ? 1 : kMaxSkipsInARow);
    if (checkpointer && (last || trainer.step() % *options.settings.checkpoint_every == 0)) {
      save_due = true;
    }
  }
  // A failure to report or save the last step needs a round in which to reach the others.
  if (absl::Status status = job.Barrier("finished"); !status.ok()) return status;
  return diverged ? Diverged(last_update) : absl::OkStatus();
}

}  // namespace

absl::StatusOr<Outcome> Train(Job& job, const Corpus& corpus, const TrainOptions& options) {
  const Settings& settings = options.settings;
  const uint64_t fingerprint = corpus.Fingerprint();
  if (absl::Status status = CheckAgreement(job, fingerprint, settings); !status.ok()) return status;
  SetMatrixThreads(MatrixThreads(job));

  Model<float> model({}, options.processor);
  const Sharding sharding(model.parameters(), {job.rank(), job.world_size(), settings.replicas});
  TrainingState state = {0, sharding.OwnSlice(model.InitialValues(settings.seed)),
                         AdamW(sharding.slice_size()).state()};
  std::optional<Checkpointer> checkpointer;
  if (options.checkpoint) {
    checkpointer.emplace(
        job, CheckpointDirectory(*options.checkpoint, model.parameters(), sharding.placement(),
                                 MakeRecipe(settings, fingerprint)));
    if (absl::Status status = checkpointer->Resume(state); !status.ok()) return status;
  }
  const int64_t resumed_step = state.step;
  if (resumed_step >= settings.steps) return Outcome{resumed_step, resumed_step};

  absl::StatusOr<Engine> engine = ConnectEngine(job, sharding, options);
  if (!engine.ok()) return AbortJob(job, engine.status());
  Trainer trainer(job, corpus, options, model, sharding, *std::move(engine), std::move(state));
  if (absl::Status status = trainer.Declare(); !status.ok()) return status;
  options.on_start(model.size(), resumed_step);
  if (absl::Status status = RunSteps(job, trainer, checkpointer, options); !status.ok()) {
    return status;
  }
  return Outcome{resumed_step, trainer.step()};
}

}  // namespace gradcoord::trainer
