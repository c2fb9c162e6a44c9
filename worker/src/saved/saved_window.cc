#include "gradcoord/worker/saved_window.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "gradcoord/core/text.h"
#include "gradcoord/proto/convert.h"
#include "saved/saved_message.h"

namespace gradcoord::worker {
namespace {

using Problem = std::optional<std::string>;
using Tensor = v1::SavedWindow::Tensor;

Problem CheckLayout(const v1::SavedLayout& saved, const v1::SavedLayout& own) {
  if (Problem problem = CheckPlace(saved, own.rank(), own.world_size())) return problem;
  const auto decode = [](const v1::Shard& shard) { return proto::Decode(shard); };
  const auto [a, b] = std::ranges::mismatch(saved.shards(), own.shards(), {}, decode, decode);
  if (a == saved.shards().end() && b == own.shards().end()) return std::nullopt;
  return "its layout differs at partition " +
         Quote(a == saved.shards().end() ? b->name() : a->name());
}

Problem CheckSettings(const v1::SavedWindow& saved, const v1::SavedWindow& form) {
  if (saved.has_layout() != form.has_layout()) {
    return saved.has_layout() ? "it was saved with a layout, and this accumulator has none"
                              : "it was saved without a layout, and this accumulator has one";
  }
  if (saved.dtype() != form.dtype()) return Differs("the type", saved.dtype(), form.dtype());
  if (saved.normalize() != form.normalize()) {
    return Differs("normalize", saved.normalize(), form.normalize());
  }
  if (form.loss_scale() != 0 && saved.loss_scale() != form.loss_scale()) {
    return Differs("loss_scale", FormatNumber(saved.loss_scale()), FormatNumber(form.loss_scale()));
  }
  if (saved.unreduced() != form.unreduced()) {
    return "it and this accumulator differ in when tensors are reduced (sync_on_last)";
  }
  return CheckLayout(saved.layout(), form.layout());
}

Problem CheckTensors(const LoadedWindow& loaded, const v1::SavedWindow& form) {
  const int count = loaded.saved.tensors_size();
  if (count != form.tensors_size()) {
    return Differs("the tensor count", absl::StrCat(count), absl::StrCat(form.tensors_size()));
  }
  if (std::ssize(loaded.tensors) != count) {
    return "it is corrupt: it does not have a section for each tensor";
  }
  for (int i = 0; i < count; ++i) {
    const Tensor& saved = loaded.saved.tensors(i);
    const Tensor& own = form.tensors(i);
    if (saved.name() != own.name() || saved.elements() != own.elements()) {
      return Differs("a tensor", absl::StrCat(Quote(saved.name()), " of ", saved.elements()),
                     absl::StrCat(Quote(own.name()), " of ", own.elements()));
    }
    if (saved.present() && saved.dtype() != own.dtype()) {
      return Differs("the gradient of " + Quote(own.name()), saved.dtype(), own.dtype());
    }
    if (loaded.IsSparse(saved)) continue;
    const int64_t width = (own.dtype().empty() ? form.dtype() : own.dtype()) == "float64" ? 8 : 4;
    if (std::ssize(loaded.tensors[i]) != (saved.present() ? own.elements() * width : 0)) {
      return "it is corrupt: the section of " + Quote(own.name()) + " has the wrong length";
    }
  }
  return std::nullopt;
}

Problem ReadTotals(const v1::SavedWindow& saved, WindowTotals& totals) {
  totals = {.updates = saved.updates(),
            .microbatches = saved.microbatches(),
            .clips = saved.clips(),
            .finite_norms = saved.finite_norms(),
            .max_norm = saved.max_norm()};
  const auto within = [](int64_t part, int64_t whole) { return part >= 0 && part <= whole; };
  const bool possible =
      within(saved.loss().microbatches(), totals.microbatches) &&
      within(totals.clips, totals.updates) && within(totals.finite_norms, totals.updates) &&
      saved.loss().terms().empty() && !CheckHistory(proto::Decode(saved.spikes())) &&
      !saved.norm_sum().negative() && std::isfinite(totals.max_norm) && totals.max_norm >= 0;
  if (possible && !proto::AddTo(saved.loss(), totals.loss) &&
      proto::AddTo(saved.norm_sum(), totals.norm_sum)) {
    return std::nullopt;
  }
  return "it is corrupt: its counters are out of range";
}

}  // namespace

absl::Status SaveWindow(const std::filesystem::path& path, SavedFile::Format format,
                        v1::SavedWindow form, const WindowTotals& totals,
                        std::vector<SavedFile::Section> tensors) {
  proto::Encode(totals.loss, *form.mutable_loss());
  form.set_updates(totals.updates);
  form.set_microbatches(totals.microbatches);
  form.set_clips(totals.clips);
  form.set_finite_norms(totals.finite_norms);
  proto::Encode(totals.norm_sum, *form.mutable_norm_sum());
  form.set_max_norm(totals.max_norm);
  const std::string description = form.SerializeAsString();
  tensors.insert(tensors.begin(), SectionOf(description));
  return SavedFile::Write(path, format, tensors);
}

absl::StatusOr<LoadedWindow> LoadWindow(const std::filesystem::path& path, SavedFile::Format format,
                                        const v1::SavedWindow& form) {
  absl::StatusOr<SavedFile> file = SavedFile::Read(path, format);
  if (!file.ok()) return file.status();
  LoadedWindow loaded{*std::move(file)};
  const std::span<const SavedFile::Section> sections = loaded.file.sections();
  Problem problem;
  if (format.kind == kStepperWindow.kind && loaded.file.version() == 1) {
    problem = ReadJsonWindow(form, loaded);
  } else if (problem = ParseDescription(loaded.file, loaded.saved); !problem) {
    loaded.tensors.assign(sections.begin() + 1, sections.end());
  }
  if (!problem) problem = CheckSettings(loaded.saved, form);
  if (!problem) problem = CheckTensors(loaded, form);
  if (!problem) problem = ReadTotals(loaded.saved, loaded.totals);
  if (problem) return loaded.file.Refuse(*problem);
  return loaded;
}

}  // namespace gradcoord::worker
