// Saving and restoring an accumulator's window.

#include <algorithm>

#include "gradcoord/client/status.h"
#include "gradcoord/core/text.h"
#include "gradcoord/proto/convert.h"
#include "saved/saved_message.h"
#include "window/window.h"

namespace gradcoord::worker {
namespace {

using Problem = std::optional<std::string>;
using std::to_string;

constexpr SavedFile::Format kFormat{"window", 1};

const char* NormalizeName(Normalize normalize) {
  return normalize == Normalize::kWeight  ? "weight"
         : normalize == Normalize::kSteps ? "steps"
                                          : "none";
}

std::string Differs(const std::string& what, const std::string& saved, const std::string& own) {
  return "it has " + what + " " + saved + ", and this accumulator has " + own;
}

Problem CheckLayout(const v1::SavedWindow& saved, const WindowKind& kind) {
  if (saved.has_layout() != kind.layout.has_value()) {
    return saved.has_layout() ? "it was saved with a layout, and this accumulator has none"
                              : "it was saved without a layout, and this accumulator has one";
  }
  if (!kind.layout) return std::nullopt;
  const v1::SavedLayout& own = *kind.layout;
  if (Problem problem = CheckPlace(saved.layout(), own.rank(), own.world_size())) return problem;
  const auto& theirs = saved.layout().shards();
  const auto [a, b] = std::mismatch(
      theirs.begin(), theirs.end(), own.shards().begin(), own.shards().end(),
      [](const v1::Shard& x, const v1::Shard& y) { return proto::Decode(x) == proto::Decode(y); });
  if (a == theirs.end() && b == own.shards().end()) return std::nullopt;
  return "its layout differs at partition " + Quote(a == theirs.end() ? b->name() : a->name());
}

Problem CheckOptions(const v1::SavedWindow& saved, const WindowKind& kind) {
  const AccumulatorOptions& options = kind.options;
  if (saved.dtype() != DTypeName(options.dtype)) {
    return Differs("the type", Quote(saved.dtype()), Quote(DTypeName(options.dtype)));
  }
  if (saved.normalize() != NormalizeName(options.normalize)) {
    return Differs("normalize", Quote(saved.normalize()), Quote(NormalizeName(options.normalize)));
  }
  if (saved.loss_scale() != options.settings.loss_scale) {
    return Differs("loss_scale", FormatNumber(saved.loss_scale()),
                   FormatNumber(options.settings.loss_scale));
  }
  if (saved.unreduced() != kind.unreduced) {
    return "it and this accumulator differ in when tensors are reduced (sync_on_last)";
  }
  if (saved.loss().microbatches() > options.steps) {
    return "it holds " + to_string(saved.loss().microbatches()) +
           " microbatches, and this accumulator's window takes " + to_string(options.steps);
  }
  return std::nullopt;
}

Problem CheckTensors(const v1::SavedWindow& saved, std::span<const SavedFile::Section> sections,
                     const TensorSet& sums) {
  const auto count = static_cast<size_t>(saved.tensors_size());
  if (count != sums.size()) {
    return Differs("a tensor count of", to_string(count), to_string(sums.size()));
  }
  if (sections.size() != count) return "it is corrupt: it does not have a section for each tensor";
  for (size_t i = 0; i < count; ++i) {
    const v1::SavedWindow::Tensor& tensor = saved.tensors(static_cast<int>(i));
    const TensorView& own = sums.owned()[i];
    if (tensor.name() != sums.name(i) || tensor.elements() != own.size) {
      return Differs("the tensor", Quote(tensor.name()) + " of " + to_string(tensor.elements()),
                     Quote(sums.name(i)) + " of " + to_string(own.size));
    }
    if (sections[i].size() != (tensor.present() ? own.bytes() : 0)) {
      return "it is corrupt: the section of " + Quote(tensor.name()) + " has the wrong length";
    }
  }
  return std::nullopt;
}

Problem ReadCounters(const v1::SavedWindow& saved, LossTotals& loss, Tally& tally) {
  tally = {saved.updates(), saved.microbatches(), saved.clips(), saved.finite_norms(), {},
           saved.max_norm()};
  const int64_t in_window = saved.loss().microbatches();
  if (proto::AddTo(saved.loss(), loss) || in_window < 0 || in_window > tally.microbatches ||
      !proto::AddTo(saved.norm_sum(), tally.norm_sum) || !tally.IsPossible()) {
    return "it is corrupt: its counters are out of range";
  }
  return std::nullopt;
}

}  // namespace

absl::Status SaveWindow(const std::filesystem::path& path, const WindowKind& kind,
                        const Window& window) {
  v1::SavedWindow saved;
  if (kind.layout) *saved.mutable_layout() = *kind.layout;
  saved.set_dtype(DTypeName(kind.options.dtype));
  saved.set_normalize(NormalizeName(kind.options.normalize));
  saved.set_loss_scale(kind.options.settings.loss_scale);
  saved.set_unreduced(kind.unreduced);
  proto::Encode(window.loss, *saved.mutable_loss());
  saved.set_updates(window.tally.updates);
  saved.set_microbatches(window.tally.microbatches);
  saved.set_clips(window.tally.clips);
  saved.set_finite_norms(window.tally.finite_norms);
  proto::Encode(window.tally.norm_sum, *saved.mutable_norm_sum());
  saved.set_max_norm(window.tally.max_norm);

  std::vector<SavedFile::Section> sections(1);
  std::vector<std::vector<std::byte>> copies(window.sums.size());
  for (size_t i = 0; i < window.sums.size(); ++i) {
    const TensorView& view = window.sums.owned()[i];
    v1::SavedWindow::Tensor& tensor = *saved.add_tensors();
    tensor.set_name(window.sums.name(i));
    tensor.set_elements(view.size);
    tensor.set_present(window.present[i]);
    sections.emplace_back();
    if (!window.present[i]) continue;
    if (auto error = window.sums.Read(i, copies[i], sections.back())) return ToStatus(*error);
  }
  const std::string description = saved.SerializeAsString();
  sections[0] = SectionOf(description);
  return SavedFile::Write(path, kFormat, sections);
}

absl::StatusOr<LoadedWindow> LoadWindow(const std::filesystem::path& path, const WindowKind& kind,
                                        const TensorSet& sums) {
  absl::StatusOr<SavedFile> file = SavedFile::Read(path, kFormat);
  if (!file.ok()) return file.status();
  v1::SavedWindow saved;
  if (absl::Status status = ParseDescription(*file, saved); !status.ok()) return status;
  const std::span<const SavedFile::Section> sections = file->sections().subspan(1);
  LossTotals loss;
  Tally tally;
  Problem problem = CheckLayout(saved, kind);
  if (!problem) problem = CheckOptions(saved, kind);
  if (!problem) problem = CheckTensors(saved, sections, sums);
  if (!problem) problem = ReadCounters(saved, loss, tally);
  if (problem) return file->Refuse(*problem);

  std::vector<bool> present;
  for (const auto& tensor : saved.tensors()) present.push_back(tensor.present());
  return LoadedWindow{*std::move(file), std::move(present), loss, tally};
}

std::optional<Error> LoadedWindow::CopyTo(Window& window) const {
  window.Clear();
  for (size_t i = 0; i < present.size(); ++i) {
    if (!present[i]) continue;
    if (auto error = window.sums.Write(i, file.sections()[i + 1].data())) return error;
  }
  window.present = present;
  window.loss = loss;
  window.tally = tally;
  return std::nullopt;
}

}  // namespace gradcoord::worker
