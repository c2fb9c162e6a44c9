#include "train.h"

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "gradcoord/trainer/adamw.h"
#include "gradcoord/trainer/batch.h"
#include "gradcoord/trainer/engine.h"
#include "gradcoord/trainer/model.h"
#include "gradcoord/trainer/sharding.h"

namespace gradcoord::trainer {
namespace {

// Fails the job for every rank, and returns the coordinator's account. An engine error is usually
// the symptom of another rank's death, and only the coordinator knows whose.
absl::Status AbortJob(Job& job, const absl::Status& cause) {
  return job.Abort(std::string{cause.message()});
}

absl::Status CheckAgreement(Job& job, const Corpus& corpus, const Settings& settings) {
  const auto ranks = job.AllGather(EncodeSettings(settings, corpus.Fingerprint()), "settings");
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

// One rank's share of the training, for one epoch.
class Trainer {
 public:
  Trainer(Job& job, const Corpus& corpus, const Settings& settings, Model<float> model,
          Sharding sharding, Engine engine, Layout layout)
      : job_(job),
        corpus_(corpus),
        settings_(settings),
        model_(std::move(model)),
        sharding_(std::move(sharding)),
        engine_(std::move(engine)),
        layout_(std::move(layout)),
        values_(sharding_.OwnSlice(model_.InitialValues(settings.seed))),
        optimizer_(values_.size()),
        gradient_(values_.size()),
        whole_values_(model_.size()),
        whole_gradient_(model_.size()) {
    for (const Shard& shard : sharding_.shards()) {
      views_.push_back({shard.name, ViewOf(sharding_.ShardOf(gradient_, views_.size()))});
    }
  }

  absl::StatusOr<StepResult> Step(int64_t step) {
    const absl::StatusOr<LocalLoss> loss = SumGradient(step);
    if (!loss.ok()) return AbortJob(job_, loss.status());

    // The step's one round. It turns the summed gradient into the clipped mean, in place.
    absl::StatusOr<StepResult> result =
        layout_.FinishStep(views_, *loss, {.max_norm = settings_.max_norm, .step = step});
    if (result.ok() && result->finite) {
      optimizer_.Update(gradient_, ScheduledRate(settings_.learning_rate, step), values_);
    }
    return result;
  }

 private:
  // Leaves this rank's slice of the global batch's gradient in `gradient_`. Nothing is divided:
  // the batch's weight is not known until the round.
  absl::StatusOr<LocalLoss> SumGradient(int64_t step) {
    const std::vector<size_t> documents =
        DrawDocuments(corpus_.size(), settings_.batch, settings_.seed, step);
    const Batch batch = PackDocuments(
        corpus_, Deal(documents, job_.rank(), job_.world_size(), settings_.seed, step));

    if (absl::Status status = engine_.Gather(values_, whole_values_); !status.ok()) return status;
    std::fill(whole_gradient_.begin(), whole_gradient_.end(), 0.0F);
    const double loss_sum = model_.Backpropagate(batch, whole_values_, whole_gradient_);
    if (absl::Status status = engine_.Reduce(whole_gradient_, gradient_); !status.ok()) {
      return status;
    }
    const int64_t targets = std::ssize(batch.targets);
    return LocalLoss{loss_sum, static_cast<double>(targets), targets};
  }

  Job& job_;
  const Corpus& corpus_;
  const Settings& settings_;
  Model<float> model_;
  Sharding sharding_;
  Engine engine_;
  Layout layout_;

  // This rank's slice. The values and the optimizer are all that lasts from one step to the next.
  std::vector<float> values_;
  AdamW optimizer_;
  std::vector<float> gradient_;
  std::vector<Gradient> views_;  // Of `gradient_`, shard by shard.

  std::vector<float> whole_values_;
  std::vector<float> whole_gradient_;
};

}  // namespace

absl::Status Train(Job& job, const Corpus& corpus, const TrainOptions& options) {
  const Settings& settings = options.settings;
  if (absl::Status status = CheckAgreement(job, corpus, settings); !status.ok()) return status;
  SetMatrixThreads(job.threads());

  Model<float> model;
  Sharding sharding(model.parameters(), {job.rank(), job.world_size(), settings.replicas});
  absl::StatusOr<Engine> engine = ConnectEngine(job, sharding, options);
  if (!engine.ok()) return AbortJob(job, engine.status());
  // This is also the round that the engine needs before its first use.
  absl::StatusOr<Layout> layout = job.Declare(sharding.shards());
  if (!layout.ok()) return layout.status();

  options.on_start(model.size());
  Trainer trainer(job, corpus, settings, std::move(model), std::move(sharding), *std::move(engine),
                  *std::move(layout));
  for (int64_t step = 1; step <= settings.steps; ++step) {
    absl::StatusOr<StepResult> result = trainer.Step(step);
    if (!result.ok()) return result.status();
    absl::Status reported =
        options.on_step({step, job.world_size(), job.epoch(), *std::move(result)});
    if (!reported.ok()) {
      AbortJob(job, reported).IgnoreError();  // This rank knows the cause better.
      return reported;
    }
  }
  // A failure to report the last step needs a round in which to reach the others.
  return job.Barrier("finished");
}

}  // namespace gradcoord::trainer
