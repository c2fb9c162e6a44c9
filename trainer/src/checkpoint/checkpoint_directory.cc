#include "checkpoint/checkpoint_directory.h"

#include <unistd.h>

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "engine/sharding.h"
#include "gradcoord/core/files.h"
#include "gradcoord/core/text.h"

namespace gradcoord::trainer {
namespace {

namespace fs = std::filesystem;

absl::Status RefuseManifest(const fs::path& directory, const std::string& problem) {
  return absl::InvalidArgumentError("cannot load " + Quote((directory / kManifestName).string()) +
                                    ": " + problem);
}

// Whether SavedFile is still writing it, or was when it crashed.
bool IsDraft(const fs::path& file) { return file.extension() == ".tmp"; }

std::string FinalName(const fs::path& file) {
  return IsDraft(file) ? file.stem() : file.filename();
}

// Empty if the path cannot be followed.
fs::path Resolve(const fs::path& path) {
  std::error_code error;
  return fs::weakly_canonical(fs::absolute(path, error), error);
}

// The regular files with the name of a shard, or of a shard's draft.
std::vector<fs::path> ListShards(const fs::path& directory) {
  std::vector<fs::path> files = ListFolder(directory, "shard-*");
  std::erase_if(files, [](const fs::path& file) {
    std::error_code gone;
    return !ParseShardName(FinalName(file)) || !fs::is_regular_file(fs::symlink_status(file, gone));
  });
  return files;
}

}  // namespace

bool IsCheckpointFile(const fs::path& directory, const fs::path& file) {
  const fs::path target = Resolve(file);
  return (FinalName(target) == kManifestName || ParseShardName(FinalName(target))) &&
         Resolve(directory / target.filename()) == target;
}

absl::StatusOr<Checkpoint> LoadCheckpoint(const fs::path& directory,
                                          std::span<const Shard> parameters, const Recipe& recipe,
                                          int64_t held) {
  const absl::StatusOr<Manifest> manifest = ReadManifest(directory);
  if (!manifest.ok()) return manifest.status();
  const auto [id, shards, updates] = manifest->counters;
  if (id.step == 0) return Checkpoint{id};
  if (const std::string model = DescribeModel(parameters); manifest->model != model) {
    return RefuseManifest(directory,
                          "it holds the model " + Quote(manifest->model) + ", not " + Quote(model));
  }
  if (const auto change = FindChange(manifest->recipe, recipe)) {
    return RefuseManifest(directory, *change);
  }
  if (id.step <= held) return Checkpoint{id};

  const Sharding saved(parameters, {0, static_cast<int>(shards)});
  TrainingState whole = {id.step, updates};
  whole.arrays.fill(std::vector<float>(saved.whole_size()));
  for (int index = 0; index < shards; ++index) {
    const absl::StatusOr<TrainingState> slice =
        ReadShard(directory, {id, index}, saved.slice_size());
    if (!slice.ok()) return slice.status();
    for (size_t i = 0; i < whole.arrays.size(); ++i) {
      saved.Put(slice->arrays[i], index, whole.arrays[i]);
    }
  }
  return Checkpoint{id, std::move(whole)};
}

absl::Status EnsureManifest(const CheckpointFolder& folder, uint64_t attempt) {
  std::error_code error;
  if (fs::symlink_status(folder.path() / kManifestName, error).type() != fs::file_type::not_found) {
    return absl::OkStatus();
  }
  const std::vector<fs::path> shards = ListShards(folder.path());
  if (shards.empty()) return PublishManifest(folder, {{.id = {0, attempt}}});
  return RefuseManifest(folder.path(),
                        "it is missing, though " + Quote(shards.front().filename().string()) +
                            " is there. Restore it, or remove the shards to start from step 1");
}

absl::Status PublishManifest(const CheckpointFolder& folder, const Manifest& manifest) {
  // Ranks that each had a copy of the directory would have agreed on what they loaded.
  for (ShardId id = {manifest.counters.id, 0}; id.index < manifest.counters.shards; ++id.index) {
    if (std::error_code error; !fs::exists(folder.path() / ShardName(id), error)) {
      return folder.Refuse(absl::StrCat("lacks ", Quote(ShardName(id)), ", which rank ", id.index,
                                        " has written. ", kShareTheDirectory));
    }
  }
  absl::Status status = WriteManifest(folder.claim(), manifest);
  if (status.ok()) status = folder.PublishFile(kManifestName);
  if (status.ok() || folder.ClaimStands()) return status;
  return folder.Refuse("was removed, or another run has taken it over");
}

void SweepShards(const CheckpointFolder& folder) {
  // If the claim stands after both looks, they saw nothing of a later epoch's, however long this
  // process is frozen before it acts on them.
  const std::vector<fs::path> shards = ListShards(folder.path());
  const absl::StatusOr<Manifest> manifest = ReadManifest(folder.path());
  if (!manifest.ok() || !folder.ClaimStands()) return;
  for (const fs::path& file : shards) {
    const ShardId id = ParseShardName(FinalName(file)).value();
    if (id.checkpoint == manifest->counters.id && id.checkpoint.step != 0) continue;
    // A draft may end anywhere, so only its name can vouch for it.
    if (IsDraft(file) || ReadShard(folder.path(), id, std::nullopt).ok()) unlink(file.c_str());
  }
}

}  // namespace gradcoord::trainer
