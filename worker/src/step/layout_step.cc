#include "step/layout_step.h"

#include <utility>

#include "absl/cleanup/cleanup.h"
#include "context.h"
#include "gradcoord/client/status.h"
#include "gradcoord/kernels/projections.h"
#include "queue/verdict.h"

namespace gradcoord::worker {

LayoutStep::LayoutStep(Channel channel, std::vector<Shard> shards, const v1::Declared& declared)
    : binding_(std::move(shards)),
      round_(std::move(channel), binding_, declared),
      backend_(threads()),
      stats_(binding_.shards().size()) {}

LayoutStep::~LayoutStep() {
  if (!queued_) return;
  Context& context = *channel().context;
  context.StopQueued("its layout was dropped while a step was queued", queued_);
  context.relay->Await({}, queued_);
}

int LayoutStep::threads() const { return channel().context->Threads(); }

StepRound& LayoutStep::round() {
  if (queued_) channel().context->AwaitQueued(queued_);
  return round_;
}

absl::StatusOr<StepResult> LayoutStep::Run(v1::StepMode mode, std::span<const Gradient> gradients,
                                           const LossTotals* loss, const StepSettings& settings,
                                           Balance* balance) {
  StepCall call = Begin(mode, settings);
  call.loss = loss;
  const absl::Cleanup forget_origin = [&] {
    if (loss != nullptr) origin_search->Clear();
  };
  if (absl::Status status = Settle(); !status.ok()) return status;
  return Complete(call, gradients, balance, /*fused=*/false);
}

void LayoutStep::SetAliases(Aliases aliases) {
  aliases_ = std::move(aliases);
  groups_.clear();
}

SpikeHistory LayoutStep::spike_history() {
  return round().has_spikes() ? round_.spikes() : SpikeHistory();
}

void LayoutStep::SetSpikeHistory(SpikeHistory history) {
  if (round().has_spikes() || history.steps > 0) round_.spikes() = std::move(history);
}

StepCall LayoutStep::Begin(v1::StepMode mode, const StepSettings& settings) {
  StepCall call{mode, settings, std::exchange(notes, {})};
  if (mode == v1::STEP_MODE_FINISH && announced) {
    if (settings.divisor.value_or(1) == 1) call.settings.divisor = announced->Divisor();
    call.announced = std::exchange(announced, std::nullopt);
  }
  return call;
}

absl::Status LayoutStep::Settle() {
  round().ForgetUnused();
  if (!queued_) return absl::OkStatus();
  if (!queued_->is_done()) return Refuse("its last step is still queued");  // In a forked child.
  const std::shared_ptr<QueuedRound> last = std::exchange(queued_, nullptr);
  absl::Status status = last->outcome().status();
  if (status.ok() || last->MarkTaken()) return absl::OkStatus();
  // Ranks that did ask have gone on to this step.
  Refuse("its last step had failed: " + std::string(status.message())).IgnoreError();
  return status;
}

std::optional<std::string> LayoutStep::Prepare(const StepCall& call,
                                               std::span<const Gradient> gradients, bool fused) {
  const bool writes = call.mode != v1::STEP_MODE_MEASURE && !fused;
  std::optional<std::string> problem = std::exchange(unwritten_, std::nullopt);
  if (!problem) problem = round_.CheckCall(call);
  if (!problem) problem = StepRound::CheckLossOf(call);
  if (!problem) problem = ParameterGroups::CheckWritten(call.settings, gradients);
  if (!problem) problem = binding_.Bind(gradients, writes && call.settings.loss_scale != 1);
  return problem ? problem : binding_.FindOverlap();
}

absl::Status LayoutStep::MatchGroups(StepCall& call) {
  constexpr size_t kKept = 4;  // As for a caller who asks for norms only in some steps.
  if (!ParameterGroups::AreAskedFor(call.settings)) return absl::OkStatus();
  for (const ParameterGroups::Shared& groups : groups_) {
    if (groups->IsFor(call.settings)) call.groups = groups;
  }
  if (call.groups) return absl::OkStatus();
  const auto matched = ParameterGroups::Match(call.settings, shards(), aliases_, &channel());
  if (!matched.ok()) return matched.status();
  if (groups_.size() == kKept) groups_.pop_front();
  call.groups = groups_.emplace_back(*matched);
  return absl::OkStatus();
}

std::span<const int64_t> LayoutStep::Firsts(const StepCall& call) {
  if (call.settings.replica_check == ReplicaCheck::kOff) return {};
  return round_.compared().Firsts(binding_);
}

absl::Status LayoutStep::Refuse(const std::string& problem) const {
  return FailRound(channel(), ErrorKind::kArgument, problem);
}

absl::StatusOr<StepResult> LayoutStep::Complete(StepCall& call, std::span<const Gradient> gradients,
                                                Balance* balance, bool fused) {
  if (call.notes.vetoes) gradients = {};
  if (auto problem = Prepare(call, gradients, fused)) return Refuse(*problem);
  if (absl::Status status = MatchGroups(call); !status.ok()) return status;
  const std::span stats = std::span(stats_).first(gradients.size());
  const std::span<const int64_t> firsts = Firsts(call);
  if (auto error = backend_.Measure(binding_.owned(), stats, firsts)) return Refuse(error->message);
  if (call.loss != nullptr) call.origin = origin_search.get();
  if (balance != nullptr) {
    if (auto error = balance->Close(gradients, binding_, account_)) return Refuse(error->message);
    call.account = &account_;
  }

  absl::StatusOr<StepResult> result =
      round_.Run(call, stats, [&](uint64_t salt, std::span<sketch::Projection> projections) {
        return ProjectAgain(gradients, salt, firsts, projections);
      });
  if (!result.ok()) return result;
  if (balance != nullptr) {
    balance->Advance();
    balance->Correct(&*result);
  }
  if (call.mode != v1::STEP_MODE_MEASURE && result->finite) {
    if (auto error = Write(call, result, fused)) return NoteUnwritten(*error);
  }
  return result;
}

std::optional<Error> LayoutStep::Write(const StepCall& call,
                                       const absl::StatusOr<StepResult>& result, bool fused) {
  if (result->limits.empty()) {
    return backend_.Scale(binding_.tasks(), VerdictOf(result, fused).factor);
  }
  const GroupedTasks grouped = call.groups->Sort(binding_.shard_indices(), binding_.tasks());
  return grouped.Scale(backend_, result->limits);
}

bool LayoutStep::ProjectAgain(std::span<const Gradient> gradients, uint64_t salt,
                              std::span<const int64_t> firsts,
                              std::span<sketch::Projection> projections) {
  kernels::Projections pass(backend_, projections.size());
  for (size_t i = 0; i < projections.size(); ++i) {
    if (firsts[i] == kernels::Backend::kNoChecksum) continue;
    const auto add = [&](const TensorView& elements, int64_t offset) {
      return pass.Add(i, elements, salt + firsts[i] + offset, 1);
    };
    if (ForEachStretch(gradients[i], binding_.owned()[i], add)) return false;
  }
  return !pass.Take(projections);
}

absl::Status LayoutStep::NoteUnwritten(const Error& error) {
  unwritten_ = "it could not write its last step, which other ranks have: " + error.message;
  return ToStatus(error);
}

}  // namespace gradcoord::worker
