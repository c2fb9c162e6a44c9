// Saving and restoring an accumulator's window.

#include <array>
#include <utility>

#include "absl/strings/str_cat.h"
#include "context.h"
#include "gradcoord/client/status.h"
#include "gradcoord/proto/convert.h"
#include "gradcoord/worker/group.h"
#include "gradcoord/worker/saved_window.h"
#include "window/accumulation.h"

namespace gradcoord::worker {

v1::SavedWindow Accumulation::Form() const {
  constexpr std::array kNormalizeNames = {"weight", "steps", "none"};
  v1::SavedWindow form;
  if (step_) {
    const Channel& channel = step_->channel();
    *form.mutable_layout() = DescribeLayout(channel.rank, channel.world_size, step_->shards());
  }
  form.set_dtype(DTypeName(options_.dtype));
  form.set_normalize(kNormalizeNames.at(static_cast<size_t>(options_.normalize)));
  form.set_loss_scale(options_.settings.loss_scale);
  form.set_unreduced(unreduced());
  for (size_t i = 0; i < sums_.size(); ++i) {
    v1::SavedWindow::Tensor& tensor = *form.add_tensors();
    tensor.set_name(sums_.name(i));
    tensor.set_elements(sums_.owned()[i].size);
  }
  return form;
}

// Equal on all ranks with no round. Work that is done again, after a restart or a Restore, comes to
// the same counts with other sums, and this keeps the files of the two from making a set.
int64_t Accumulation::Moment(uint64_t saves) const {
  if (!step_) return 0;
  const Channel& channel = step_->channel();
  const uint64_t run = channel.context->connection->joined().run();
  return static_cast<int64_t>(run + (channel.epoch.value_or(0) << 40) + (restores_ << 20) + saves);
}

absl::Status Accumulation::Save(const std::filesystem::path& path) {
  if (announced_) {
    return ToStatus({ErrorKind::kArgument,
                     "a window whose weights were announced cannot be saved. Finish it first"});
  }
  v1::SavedWindow form = Form();
  const SpikeHistory spikes = step_ ? step_->spike_history() : alone_->spikes_;
  if (spikes.steps > 0) proto::Encode(spikes, *form.mutable_spikes());
  // Each update is a round.
  if (std::exchange(updates_at_save_, totals_.updates) != totals_.updates) {
    files_.OnRound();
    saves_.clear();
  }
  // Ranks may have unequal numbers of microbatches, so only this tells one save from the next.
  uint64_t& saves = saves_[path];
  form.set_moment(Moment(saves));
  std::vector<SavedFile::Section> sections(sums_.size());
  std::vector<std::vector<std::byte>> copies(sums_.size());
  for (size_t i = 0; i < sums_.size(); ++i) {
    if (!sums_.present[i]) continue;
    form.mutable_tensors(static_cast<int>(i))->set_present(true);
    if (auto error = sums_.Read(i, copies[i], sections[i])) return ToStatus(*error);
  }
  absl::Status status = files_.Save(path, std::move(form), totals_, std::move(sections));
  if (status.ok() && unreduced()) ++saves;
  return status;
}

absl::Status Accumulation::Restore(const std::filesystem::path& path) {
  if (busy) return Refuse(kBusy);
  std::optional<Group> group;
  if (step_) group.emplace(step_->channel());
  const absl::StatusOr<LoadedWindow> loaded =
      group ? files_.Load(*group, path, Form()) : LoadWindow(path, kAccumulatorWindow, Form());
  if (!loaded.ok()) return loaded.status();
  const int64_t microbatches = loaded->saved.loss().microbatches();
  if (microbatches > options_.steps) {
    const absl::Status refusal = loaded->file.Refuse(
        absl::StrCat("it holds ", microbatches,
                     " microbatches, and this accumulator's window takes ", options_.steps));
    return group ? Refuse(std::string{refusal.message()}) : refusal;
  }
  if (absl::Status agreed = group ? group->Barrier("restored") : absl::OkStatus(); !agreed.ok()) {
    return agreed;
  }
  ++restores_;
  saves_.clear();
  sums_.Clear();
  for (int i = 0; i < loaded->saved.tensors_size(); ++i) {
    if (!loaded->saved.tensors(i).present()) continue;
    if (auto error = sums_.Write(i, loaded->tensors[i])) {
      Reset();  // Only a GPU can fail here, and no part of a window must be left.
      return Refuse(error->message);
    }
  }
  totals_ = loaded->totals;
  announced_.reset();
  if (step_) {
    step_->SetSpikeHistory(proto::Decode(loaded->saved.spikes()));
  } else {
    alone_->spikes_ = proto::Decode(loaded->saved.spikes());
  }
  if (Balance* checked = balance()) {
    checked->Clear();
    if (microbatches > 0) checked->Skip();
  }
  return absl::OkStatus();
}

}  // namespace gradcoord::worker
