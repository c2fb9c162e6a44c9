// Saving and restoring an accumulator's window.

#include <array>
#include <utility>

#include "absl/strings/str_cat.h"
#include "gradcoord/client/status.h"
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

absl::Status Accumulation::Save(const std::filesystem::path& path) const {
  v1::SavedWindow form = Form();
  std::vector<SavedFile::Section> sections(sums_.size());
  std::vector<std::vector<std::byte>> copies(sums_.size());
  for (size_t i = 0; i < sums_.size(); ++i) {
    if (!sums_.present[i]) continue;
    form.mutable_tensors(static_cast<int>(i))->set_present(true);
    if (auto error = sums_.Read(i, copies[i], sections[i])) return ToStatus(*error);
  }
  return SaveWindow(path, kAccumulatorWindow, std::move(form), totals_, std::move(sections));
}

absl::Status Accumulation::Restore(const std::filesystem::path& path) {
  if (busy) return Refuse(kBusy);
  absl::StatusOr<LoadedWindow> loaded = LoadWindow(path, kAccumulatorWindow, Form());
  const int64_t microbatches = loaded.ok() ? loaded->saved.loss().microbatches() : 0;
  if (microbatches > options_.steps) {
    loaded = loaded->file.Refuse(absl::StrCat("it holds ", microbatches,
                                              " microbatches, and this accumulator's window takes ",
                                              options_.steps));
  }
  if (!loaded.ok()) return step_ ? Refuse(std::string{loaded.status().message()}) : loaded.status();
  if (step_) {
    // Sums that are already reduced hold every rank's microbatches, so their number must agree too.
    std::string moment = absl::StrCat("restore after update ", loaded->totals.updates);
    if (!unreduced()) absl::StrAppend(&moment, " and microbatch ", microbatches);
    if (absl::Status agreed = Group(step_->channel()).Barrier(moment); !agreed.ok()) return agreed;
  }
  sums_.Clear();
  for (int i = 0; i < loaded->saved.tensors_size(); ++i) {
    if (!loaded->saved.tensors(i).present()) continue;
    if (auto error = sums_.Write(i, loaded->tensors[i])) {
      Reset();  // Only a GPU can fail here, and no part of a window must be left.
      return Refuse(error->message);
    }
  }
  totals_ = loaded->totals;
  if (Balance* checked = balance()) {
    checked->Clear();
    if (microbatches > 0) checked->Skip();
  }
  return absl::OkStatus();
}

}  // namespace gradcoord::worker
