#include "watcher.h"

#include <algorithm>
#include <utility>

namespace gradcoord::access {
namespace {

using credentials::File;

constexpr absl::Duration kInterval = absl::Milliseconds(250);

absl::StatusOr<std::vector<File>> Read(const std::vector<Watcher::Path>& paths) {
  std::vector<File> files;
  for (const auto& [what, path] : paths) {
    absl::StatusOr<File> file = ReadFile(what, path, credentials::Pipes::kAllowed);
    if (!file.ok()) return file.status();
    files.push_back(*std::move(file));
  }
  return files;
}

}  // namespace

absl::Status Watcher::Add(std::vector<Path> paths, std::string kept, Load load) {
  const absl::StatusOr<std::vector<File>> files = Read(paths);
  if (!files.ok()) return files.status();
  if (absl::Status status = load(*files); !status.ok()) return status;
  if (std::ranges::all_of(*files, &File::regular)) {
    sets_.push_back({std::move(paths), std::move(kept), std::move(load), *files, files});
  }
  return absl::OkStatus();
}

void Watcher::Start(std::function<void()> also) {
  if (sets_.empty()) return;
  thread_ = std::jthread([this, also = std::move(also)] {
    while (!stop_.WaitForNotificationWithTimeout(kInterval)) {
      for (Set& set : sets_) Look(set);
      also();
    }
  });
}

void Watcher::Look(Set& set) const {
  const absl::StatusOr<std::vector<File>> before = std::exchange(set.seen, Read(set.paths));
  // A file that is being written could pass for a shorter one, so it must hold still first.
  if (set.seen != before) return;
  if (set.seen.ok() && *set.seen == set.loaded) return set.complaint.clear();
  // A bad set is tried at every look, since time may make a certificate valid.
  const absl::Status status = set.seen.ok() ? set.load(*set.seen) : set.seen.status();
  if (status.ok()) {
    set.loaded = *set.seen;
    set.complaint.clear();
    log_(false, "reloaded " + set.loaded[0].name);
  } else if (const std::string why{status.message()}; std::exchange(set.complaint, why) != why) {
    log_(true, "keeping the old " + set.kept + ": " + why);
  }
}

}  // namespace gradcoord::access
