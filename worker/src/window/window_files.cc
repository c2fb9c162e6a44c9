#include "gradcoord/worker/window_files.h"

#include <algorithm>
#include <array>
#include <random>
#include <utility>

#include "absl/strings/str_cat.h"
#include "gradcoord/client/status.h"
#include "gradcoord/core/files.h"
#include "gradcoord/core/ranks_by_claim.h"
#include "gradcoord/core/text.h"

namespace gradcoord::worker {
namespace {

namespace fs = std::filesystem;
using Rows = std::vector<std::vector<double>>;  // For each rank, the marks of its files.

constexpr int64_t kLargestMark = (int64_t{1} << 48) - 1;  // A double holds it exactly.
constexpr double kNoFile = -1;

// Newest first.
std::array<fs::path, 3> Generations(const fs::path& path) {
  return {path, path.string() + ".previous", path.string() + ".older"};
}

fs::path Absolute(const fs::path& path) {
  std::error_code ignored;
  return fs::absolute(path, ignored).lexically_normal();
}

bool IsFile(const fs::path& path) {
  std::error_code missing;
  return fs::is_regular_file(path, missing);
}

// Gives the file a second name. It keeps the first, so that no crash leaves none there.
std::error_code Duplicate(const fs::path& from, const fs::path& to) {
  std::error_code error;
  fs::remove(to, error);
  if (!error) fs::create_hard_link(from, to, error);
  // Not every file system has links.
  return error && fs::copy_file(from, to, error) ? Sync(to) : error;
}

// What the ranks' files of one save agree in, beside their `moment`.
std::string Position(const LoadedWindow& window, SavedFile::Format format) {
  if (format.kind == kStepperWindow.kind) return "restore";
  std::string words = absl::StrCat("restore after update ", window.totals.updates);
  // Sums that are already reduced hold every rank's microbatches, so their number must agree too.
  if (!window.saved.unreduced()) {
    absl::StrAppend(&words, " and microbatch ", window.saved.loss().microbatches());
  }
  return words;
}

// Equal for the ranks' files of one save, on any machine.
double Mark(const absl::StatusOr<LoadedWindow>& window, SavedFile::Format format) {
  if (!window.ok()) return kNoFile;
  uint64_t hash = 0xcbf29ce484222325;  // FNV-1a.
  for (const char c : absl::StrCat(window->saved.moment(), Position(*window, format))) {
    hash = (hash ^ static_cast<unsigned char>(c)) * 0x100000001b3;
  }
  return static_cast<double>(hash & kLargestMark);
}

// The newest that every rank has, or kNoFile.
double Common(const Rows& rows) {
  for (const double mark : rows[0]) {
    const auto has = [&](const auto& row) { return std::ranges::count(row, mark) > 0; };
    if (mark != kNoFile && std::ranges::all_of(rows, has)) return mark;
  }
  return kNoFile;
}

// Fails a round on every rank, and blames those whose newest file is the odd one.
absl::Status Disagree(Group& group, const Rows& rows, const SavedFile& own,
                      const std::string& position) {
  // If the ranks' positions differ, the coordinator's error lists them.
  if (absl::Status status = group.Barrier(position); !status.ok()) return status;
  RanksByClaim claims;
  for (int rank = 0; rank < group.world_size(); ++rank) {
    claims.Add(FormatNumber(rows[rank][0]), rank);
  }
  if (std::ranges::count(RanksByClaim::AtFault(claims.Sorted()), group.rank()) == 0) {
    return group.Barrier(position);
  }
  const absl::Status refusal = own.Refuse(
      "other ranks have files of another save, and no earlier save is common to all. Give every "
      "rank its file of one save");
  return group.Abort(std::string{refusal.message()});
}

}  // namespace

// After each line, the save that every rank is known to have is still under one of the names.
std::error_code WindowFiles::KeepEarlier(const Path& path) {
  const auto [newest, previous, older] = Generations(path);
  std::error_code error;
  if (const auto loaded = loaded_instead_.extract(path); loaded && IsFile(loaded.mapped())) {
    fs::rename(loaded.mapped(), newest, error);
  }
  if (error) return error;
  if (!saved_since_round_.contains(path)) {
    fs::remove(older, error);
    if (!error) fs::remove(previous, error);
  } else if (IsFile(previous) && !IsFile(older)) {
    fs::rename(previous, older, error);
  }
  if (!error && IsFile(newest)) error = Duplicate(newest, previous);
  if (!error) saved_since_round_.insert(path);
  return error;
}

absl::Status WindowFiles::Save(const Path& path, v1::SavedWindow form, const WindowTotals& totals,
                               std::vector<SavedFile::Section> tensors) {
  if (form.layout().world_size() > 1 && path.has_filename()) {
    if (const std::error_code error = KeepEarlier(Absolute(path))) {
      return ToStatus(
          {ErrorKind::kArgument,
           absl::StrCat("cannot save \"", Printable(path.string(), 1024),
                        "\": the last save cannot be kept beside it: ", error.message())});
    }
  }
  return SaveWindow(path, format_, std::move(form), totals, std::move(tensors));
}

absl::Status WindowFiles::SaveTogether(Group& group, const Path& path, v1::SavedWindow form,
                                       const WindowTotals& totals,
                                       std::vector<SavedFile::Section> tensors) {
  std::random_device random;
  const auto draw =
      static_cast<double>(std::uniform_int_distribution<int64_t>(0, kLargestMark)(random));
  // Only rank 0's counts. The largest of many would be much the same each time.
  const auto moment =
      group.AllReduce(std::array{group.rank() == 0 ? draw : 0}, Reduction::kMax, "save");
  if (!moment.ok()) return moment.status();
  form.set_moment(static_cast<int64_t>(moment->front()));
  const absl::Status written = Save(path, std::move(form), totals, std::move(tensors));
  absl::Status status =
      written.ok() ? group.Barrier("saved") : group.Abort(std::string{written.message()});
  if (status.ok()) saved_since_round_.erase(Absolute(path));
  return status;
}

absl::StatusOr<LoadedWindow> WindowFiles::Load(Group& group, const Path& path,
                                               const v1::SavedWindow& form) {
  // No crash leaves this one missing or damaged, so an earlier save must not hide such a fault.
  absl::StatusOr<LoadedWindow> window = LoadWindow(path, format_, form);
  if (!window.ok()) return group.Abort(std::string{window.status().message()});
  std::vector<double> marks = {Mark(window, format_)};
  absl::StatusOr<Rows> rows = group.AllGather(marks, "restore");
  const std::array<Path, 3> files = Generations(Absolute(path));
  if (rows.ok() && Common(*rows) == kNoFile) {
    for (size_t i = 1; i < files.size(); ++i) {
      marks.push_back(Mark(LoadWindow(files[i], format_, form), format_));
    }
    rows = group.AllGather(marks, "restore an earlier save");
  }
  if (!rows.ok()) return rows.status();
  const double common = Common(*rows);
  if (common == kNoFile) return Disagree(group, *rows, window->file, Position(*window, format_));

  saved_since_round_.erase(files[0]);
  loaded_instead_.erase(files[0]);
  if (common == marks[0]) return window;
  const Path& earlier = files.at(std::ranges::find(marks, common) - marks.begin());
  loaded_instead_[files[0]] = earlier;
  window = LoadWindow(earlier, format_, form);
  if (!window.ok()) return group.Abort(std::string{window.status().message()});
  return window;
}

}  // namespace gradcoord::worker
