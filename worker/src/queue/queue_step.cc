// LayoutStep's queued step.

#include <cstring>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "context.h"
#include "gradcoord/client/status.h"
#include "queue/late_loss.h"
#include "queue/verdict.h"
#include "step/layout_step.h"

namespace gradcoord::worker {
namespace {

Place PlaceOf(std::span<const Gradient> gradients, const QueueOptions& options) {
  if (options.scalars) return {options.scalars->device, options.scalars->stream};
  if (gradients.empty()) return {};
  return {gradients[0].values.device, gradients[0].values.stream};
}

// A round lasts until its slowest rank comes. If the card cannot be used, the step says why.
bool MayWait(Place place, kernels::Backends& backend) {
  bool has_limit = false;
  if (!backend.OpenGpu()) std::ignore = backend.gpu().HasTimeLimit(place.device, has_limit);
  return !has_limit;
}

// For a step that is not queued. It waits for the stream.
std::optional<std::string> TotalNow(const QueuedLoss& loss, Place place, kernels::Backends& backend,
                                    OriginSearch& origin, LossTotals& totals) {
  std::vector<kernels::Fetch> fetches;
  ListFetches(loss, fetches);
  std::vector<std::byte> fetched;
  for (const kernels::Fetch& fetch : fetches) {
    fetched.resize(fetched.size() + fetch.bytes);
    std::byte* const to = fetched.data() + fetched.size() - fetch.bytes;
    const TensorView from{const_cast<void*>(fetch.data),
                          static_cast<int64_t>(fetch.bytes / sizeof(double)), DType::kFloat64,
                          place.device, place.stream};
    if (!kernels::IsOnGpu(from)) {
      std::memcpy(to, fetch.data, fetch.bytes);
      continue;
    }
    std::optional<Error> error = backend.OpenGpu();
    if (!error) error = backend.gpu().CopyToHost(from, to);
    if (error) return error->message;
  }
  return TotalOf(loss, fetched.data(), origin, totals);
}

// What the stream would have done last, for a step that is not queued.
std::optional<Error> Conclude(const kernels::Verdict& verdict, std::span<const Gradient> gradients,
                              const std::optional<TensorView>& scalars,
                              kernels::Backends& backend) {
  for (const Gradient& gradient : verdict.scalars.ok ? std::span<const Gradient>() : gradients) {
    // One at a time, because the step may have failed for a buffer that is refused here too.
    const TensorView target = gradient.out.value_or(gradient.values);
    const kernels::ScaleTask task{target, target};
    if (gradient.write) std::ignore = backend.Scale({&task, 1}, {0, 0});
  }
  if (!scalars || CheckScalarsView(*scalars)) return std::nullopt;
  if (kernels::IsOnGpu(*scalars)) {
    if (auto error = backend.OpenGpu()) return error;
    return backend.gpu().CopyFromHost(&verdict.scalars, *scalars);
  }
  std::memcpy(scalars->data, &verdict.scalars, sizeof verdict.scalars);
  return std::nullopt;
}

}  // namespace

absl::StatusOr<PendingStep> LayoutStep::Queue(v1::StepMode mode,
                                              std::span<const Gradient> gradients,
                                              const QueuedLoss* loss, const StepSettings& settings,
                                              const QueueOptions& given, Balance* balance) {
  StepCall call = Begin(mode, settings);
  const QueueOptions options{given.scalars, given.fused && settings.limits.empty()};
  const absl::Cleanup forget_origin = [&] {
    if (loss != nullptr) origin_search->Clear();
  };
  if (absl::Status status = Settle(); !status.ok()) return status;

  const Place place = PlaceOf(gradients, options);
  absl::StatusOr<StepResult> outcome;
  if (auto problem = options.scalars ? CheckScalarsView(*options.scalars) : std::nullopt) {
    outcome = Refuse(*problem);
  } else if (CanQueue(gradients, place) && !call.notes.vetoes && MayWait(place, backend_)) {
    const absl::Status status = Enqueue(call, gradients, loss, place, options, balance);
    if (status.ok()) return PendingStep(channel().context, queued_);
    outcome = status;
  } else {
    LossTotals totals;
    if (loss != nullptr) {
      problem = TotalNow(*loss, place, backend_, *origin_search, totals);
      call.loss = &totals;
    }
    outcome = problem ? Refuse(*problem) : Complete(call, gradients, balance, options.fused);
  }
  const auto error =
      Conclude(VerdictOf(outcome, options.fused), gradients, options.scalars, backend_);
  if (error && outcome.ok()) outcome = NoteUnwritten(*error);
  queued_ = std::make_shared<QueuedRound>(std::move(outcome));
  return PendingStep(channel().context, queued_);
}

absl::Status LayoutStep::Enqueue(StepCall& call, std::span<const Gradient> gradients,
                                 const QueuedLoss* loss, Place place, const QueueOptions& options,
                                 Balance* balance) {
  if (auto problem = Prepare(call, gradients, options.fused)) return Refuse(*problem);
  if (absl::Status status = MatchGroups(call); !status.ok()) return status;
  GroupedTasks grouped;
  if (!call.settings.limits.empty()) {
    grouped = call.groups->Sort(binding_.shard_indices(), binding_.tasks());
  }
  std::optional<kernels::Fetch> projections;
  std::optional<Error> error = backend_.OpenGpu();
  if (!error && balance != nullptr)
    error = balance->Close(gradients, binding_, account_, place, &projections);
  std::vector<kernels::Fetch> fetches;
  if (projections) fetches.push_back(*projections);
  if (loss != nullptr) ListFetches(*loss, fetches);
  const kernels::QueuedWork work{
      .place = place,
      .tensors = binding_.owned(),
      .firsts = Firsts(call),
      .tasks = grouped.ends.empty() ? binding_.tasks() : grouped.tasks,
      .group_ends = grouped.ends,
      .fetches = fetches,
      .scalars = options.scalars ? static_cast<StepScalars*>(options.scalars->data) : nullptr};
  std::shared_ptr<kernels::QueuedPasses> passes;
  if (!error) error = backend_.gpu().QueueRead(work, passes);
  if (error) {
    if (projections) balance->AbandonQueued();
    return Refuse(error->message);
  }

  // The next window begins before this step is judged, so it gets copies of what is this one's.
  const auto origin = std::make_shared<OriginSearch>();
  if (loss != nullptr) origin_search->CopyTo(*origin);
  if (balance != nullptr) balance->Advance();
  const auto run = [this, call, origin, stamped = round_.Stamp(call),
                    has_balance = balance != nullptr,
                    late = loss != nullptr ? std::optional(*loss) : std::nullopt,
                    projection_bytes = projections ? projections->bytes : 0](
                       const QueuedRound& round) -> absl::StatusOr<StepResult> {
    if (auto problem = round.AwaitRead()) return Refuse(*problem);
    const kernels::QueuedPasses& read = round.passes();
    StepCall own = call;
    own.stamped = &stamped;
    LossTotals totals;
    if (late) {
      own.loss = &totals;
      own.origin = origin.get();
      auto problem = TotalOf(*late, read.fetched() + projection_bytes, *origin, totals);
      if (!problem) problem = StepRound::CheckLossOf(own);
      if (problem) return Refuse(*problem);
    }
    if (projection_bytes > 0) account_.AddFetched(read.fetched());
    if (has_balance) own.account = &account_;
    const std::span stats = std::span(stats_).first(binding_.owned().size());
    for (size_t i = 0; i < stats.size(); ++i) read.Stats(i, stats[i]);
    return round_.Run(own, stats, [&](uint64_t salt, std::span<sketch::Projection> projected) {
      if (round.AwaitProjections(salt)) return false;
      for (size_t i = 0; i < projected.size(); ++i) projected[i] = read.ProjectionOf(i);
      return true;
    });
  };
  queued_ =
      std::make_shared<QueuedRound>(passes, options.fused, [run, balance](QueuedRound& round) {
        absl::StatusOr<StepResult> result = run(round);
        if (balance != nullptr) balance->Correct(result.ok() ? &*result : nullptr);
        return result;
      });

  // First, since from here on any call of CUDA's may block until the stream has its answer.
  channel().context->relay->Push(queued_);
  error = passes->QueueWrite();
  if (!error) return absl::OkStatus();
  queued_->Cancel(error->message);
  const absl::Status status = PendingStep(channel().context, queued_).Wait().status();
  return status.ok() ? NoteUnwritten(*error) : status;
}

}  // namespace gradcoord::worker
