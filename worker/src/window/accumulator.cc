#include "gradcoord/worker/accumulator.h"

#include <exception>
#include <utility>

#include "gradcoord/client/status.h"
#include "window/accumulation.h"

namespace gradcoord {
namespace {

using worker::Accumulation;

absl::Status BadArgument(const std::string& message) {
  return ToStatus({ErrorKind::kArgument, message});
}

std::vector<Shard> WholeShards(std::vector<TensorSpec> tensors) {
  std::vector<Shard> shards;
  shards.reserve(tensors.size());
  for (TensorSpec& tensor : tensors) shards.push_back({std::move(tensor.name), {tensor.elements}});
  return shards;
}

// A future reports a broken promise, or its producer's failure, by throwing.
absl::StatusOr<LocalLoss> Await(std::future<absl::StatusOr<LocalLoss>>& read) {
  try {
    return read.get();
  } catch (const std::exception& error) {
    return BadArgument(std::string("the loss could not be read: ") + error.what());
  }
}

}  // namespace

PendingBackward::~PendingBackward() {
  if (accumulation_) accumulation_->busy = false;
}

bool PendingBackward::ready() const {
  return !read_.valid() || read_.wait_for(std::chrono::seconds(0)) != std::future_status::timeout;
}

absl::StatusOr<BackwardResult> PendingBackward::Finish() {
  const std::shared_ptr<Accumulation> accumulation = std::move(accumulation_);
  if (!accumulation) return BadArgument("this backward_sum has already been finished");
  accumulation->busy = false;
  const absl::StatusOr<LocalLoss> loss = Await(read_);
  if (!loss.ok()) return accumulation->PassOn("reading the loss", loss.status());
  return accumulation->BackwardSum(*loss, backward_);
}

absl::StatusOr<Accumulator> Accumulator::Create(std::vector<TensorSpec> tensors,
                                                const AccumulatorOptions& options, int threads) {
  if (threads < 0) return BadArgument("cannot make an accumulator: threads is negative");
  return Accumulation::Create(
      {.options = options, .inputs = WholeShards(std::move(tensors)), .alone = LoneStep(threads)});
}

absl::StatusOr<Accumulator> Accumulator::Create(const Layout& layout,
                                                const AccumulatorOptions& options,
                                                std::optional<TensorReduction> reduction) {
  std::vector<Shard> inputs = reduction && !reduction->inputs.empty()
                                  ? WholeShards(std::move(reduction->inputs))
                                  : layout.shards();
  return Accumulation::Create({options, std::move(inputs), layout.step_, std::move(reduction)});
}

absl::StatusOr<TermWeights> Accumulator::AnnounceWeights(const TermWeights& weights) {
  return accumulation_->AnnounceWeights(weights);
}

absl::StatusOr<std::optional<WindowResult>> Accumulator::Step(
    std::span<const NamedTensor> gradients, const LocalLoss& loss) {
  if (auto problem = CheckLoss(loss.weight, loss.count)) return accumulation_->Refuse(*problem);
  LossTotals totals;
  totals.Add(loss.loss_sum, loss.weight, loss.count);
  return accumulation_->Step(gradients, totals);
}

absl::StatusOr<std::optional<WindowResult>> Accumulator::StepTotals(
    std::span<const NamedTensor> gradients, const LossTotals& loss) {
  return accumulation_->Step(gradients, loss);
}

absl::StatusOr<BackwardResult> Accumulator::BackwardSum(
    const LocalLoss& loss, absl::FunctionRef<BackwardSignature> backward) {
  return accumulation_->BackwardSum(loss, backward);
}

absl::StatusOr<PendingBackward> Accumulator::BackwardSumAsync(
    std::future<absl::StatusOr<LocalLoss>> read, std::function<BackwardSignature> backward) {
  if (!read.valid() || !backward) return accumulation_->Refuse("the read or the backward is empty");
  if (auto problem = accumulation_->CheckRoom({})) return accumulation_->Refuse(*problem);
  accumulation_->busy = true;
  PendingBackward pending;
  pending.accumulation_ = accumulation_;
  pending.read_ = std::move(read);
  pending.backward_ = std::move(backward);
  return pending;
}

absl::StatusOr<std::optional<WindowResult>> Accumulator::Flush() { return accumulation_->Flush(); }

void Accumulator::Reset() { accumulation_->Reset(); }

int64_t Accumulator::microbatches() const {
  return static_cast<int64_t>(accumulation_->totals().loss.microbatches);
}

AccumulatorStats Accumulator::stats() const { return accumulation_->totals().Stats(); }

std::span<const Place> Accumulator::gpu_places() const { return accumulation_->gpu_places(); }

std::shared_ptr<void> Accumulator::Hold(const TensorView& view) const {
  return accumulation_->Hold(view);
}

absl::Status Accumulator::Save(const std::filesystem::path& path) const {
  return accumulation_->Save(path);
}

absl::Status Accumulator::Restore(const std::filesystem::path& path) {
  return accumulation_->Restore(path);
}

}  // namespace gradcoord
