#include "window/window.h"

#include <utility>

#include "gradcoord/client/status.h"

namespace gradcoord::worker {

absl::Status Window::Save(const std::filesystem::path& path, v1::SavedWindow form) const {
  std::vector<SavedFile::Section> sections(sums.size());
  std::vector<std::vector<std::byte>> copies(sums.size());
  for (size_t i = 0; i < sums.size(); ++i) {
    if (!present[i]) continue;
    form.mutable_tensors(static_cast<int>(i))->set_present(true);
    if (auto error = sums.Read(i, copies[i], sections[i])) return ToStatus(*error);
  }
  return SaveWindow(path, kAccumulatorWindow, std::move(form), totals, std::move(sections));
}

std::optional<Error> Window::Restore(const LoadedWindow& loaded) {
  Clear();
  std::vector<bool> restored;
  for (const auto& tensor : loaded.saved.tensors()) {
    const size_t i = restored.size();
    restored.push_back(tensor.present());
    if (!tensor.present()) continue;
    if (auto error = sums.Write(i, loaded.tensors[i].data())) return error;
  }
  present = std::move(restored);
  totals = loaded.totals;
  return std::nullopt;
}

}  // namespace gradcoord::worker
