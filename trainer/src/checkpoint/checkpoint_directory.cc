#include "checkpoint/checkpoint_directory.h"

#include <unistd.h>

#include <cerrno>
#include <string>

#include "absl/strings/str_cat.h"
#include "gradcoord/core/text.h"

namespace gradcoord::trainer {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kDraftSuffix = ".tmp";  // SavedFile's, for a file being written.

absl::Status RefuseFile(const fs::path& path, const std::string& problem) {
  return absl::InvalidArgumentError("cannot load " + Quote(path.string()) + ": " + problem);
}

// Returns whether `name` was a draft's.
bool RemoveDraftSuffix(std::string& name) {
  const bool draft = name.ends_with(kDraftSuffix);
  if (draft) name.resize(name.size() - kDraftSuffix.size());
  return draft;
}

// Empty if the path cannot be followed.
fs::path Resolve(const fs::path& path) {
  std::error_code error;
  return fs::weakly_canonical(fs::absolute(path, error), error);
}

// A regular file with the name of a shard, or of a shard's draft.
struct ShardFile {
  fs::path path;
  ShardId id;
  bool draft;
};

std::vector<ShardFile> ListShards(const fs::path& directory) {
  std::vector<ShardFile> files;
  std::error_code error;
  for (fs::directory_iterator entry(directory, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    std::string name = entry->path().filename();
    const bool draft = RemoveDraftSuffix(name);
    const std::optional<ShardId> id = ParseShardName(name);
    std::error_code gone;
    if (id && fs::is_regular_file(entry->symlink_status(gone))) {
      files.push_back({entry->path(), *id, draft});
    }
  }
  return files;
}

}  // namespace

absl::Status CheckpointDirectory::Make(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  if (!error && access(path.c_str(), R_OK | W_OK | X_OK) != 0) {
    error.assign(errno, std::generic_category());
  }
  return error ? RefuseDirectory(path, "cannot be written: " + error.message()) : absl::OkStatus();
}

bool CheckpointDirectory::Reserves(const fs::path& directory, const fs::path& file) {
  const fs::path target = Resolve(file);
  std::string name = target.filename();
  RemoveDraftSuffix(name);
  return (name == kManifestName || ParseShardName(name)) &&
         Resolve(directory / target.filename()) == target;
}

absl::Status CheckpointDirectory::BeginClaim(const Claimant& claimant) {
  absl::StatusOr<std::unique_ptr<DirectoryClaim>> claim = DirectoryClaim::Create(path_, claimant);
  if (!claim.ok()) return claim.status();
  claim_ = *std::move(claim);
  return absl::OkStatus();
}

absl::Status CheckpointDirectory::CompleteClaim(uint64_t attempt) {
  if (absl::Status status = claim_->RevokeOthers(); !status.ok()) return status;
  std::error_code error;
  if (fs::symlink_status(ManifestPath(), error).type() != fs::file_type::not_found) {
    return absl::OkStatus();
  }
  if (const std::vector<ShardFile> shards = ListShards(path_); !shards.empty()) {
    return RefuseFile(ManifestPath(), "it is missing, though " +
                                          Quote(shards.front().path.filename().string()) +
                                          " is there. Restore it, or remove the shards to start "
                                          "from step 1");
  }
  return Replace({.id = {0, attempt}});
}

absl::Status CheckpointDirectory::Replace(const Manifest& manifest) const {
  absl::Status status = WriteManifest(claim_->Draft(kManifestName), manifest);
  if (status.ok()) status = claim_->Publish(kManifestName);
  if (status.ok() || claim_->Stands()) return status;
  return RefuseDirectory(path_, "was removed, or another run has taken it over");
}

absl::StatusOr<CheckpointDirectory::Loaded> CheckpointDirectory::Load(int64_t held) const {
  if (std::error_code error; placement_.rank != 0 && !fs::exists(ManifestPath(), error)) {
    return RefuseFile(ManifestPath(),
                      "this rank does not see it. Every rank's --checkpoint must "
                      "be one shared directory");
  }
  const absl::StatusOr<Manifest> manifest = ReadManifest(ManifestPath());
  if (!manifest.ok()) return manifest.status();
  if (manifest->id.step == 0) return Loaded{manifest->id};
  if (const std::string model = DescribeModel(parameters_); manifest->model != model) {
    return RefuseFile(ManifestPath(),
                      "it holds the model " + Quote(manifest->model) + ", not " + Quote(model));
  }
  if (const auto change = FindChange(manifest->recipe, recipe_)) {
    return RefuseFile(ManifestPath(), *change);
  }
  if (manifest->id.step <= held) return Loaded{manifest->id};
  absl::StatusOr<TrainingState> state = Reshard(*manifest);
  if (!state.ok()) return state.status();
  return Loaded{manifest->id, *std::move(state)};
}

// Goes through the whole model, which every rank holds during a step anyway.
absl::StatusOr<TrainingState> CheckpointDirectory::Reshard(const Manifest& manifest) const {
  const Sharding saved(parameters_, {0, static_cast<int>(manifest.shards)});
  TrainingState state = {.step = manifest.id.step, .optimizer = {.updates = manifest.updates}};
  const auto arrays = ArraysOf(state);
  for (ShardId id = {manifest.id, 0}; id.index < manifest.shards; ++id.index) {
    absl::StatusOr<TrainingState> shard = ReadShard(path_ / ShardName(id), id, saved.slice_size());
    if (!shard.ok()) return shard.status();
    for (size_t i = 0; i < arrays.size(); ++i) {
      const std::vector<float>& slice = *ArraysOf(*shard)[i];
      arrays[i]->insert(arrays[i]->end(), slice.begin(), slice.end());
    }
  }
  const Sharding own(parameters_, placement_);
  std::vector<float> whole(own.whole_size());
  for (std::vector<float>* array : arrays) {
    saved.Join(*array, whole);
    *array = own.OwnSlice(whole);
  }
  return state;
}

absl::Status CheckpointDirectory::TryWriting(uint64_t attempt) const {
  // No checkpoint has shards at step 0, so one that a crash leaves is swept.
  const ShardId id = {{0, attempt}, placement_.rank};
  const fs::path path = path_ / ShardName(id);
  absl::Status status = WriteShard(path, id, {});
  unlink(path.c_str());
  return status;
}

absl::Status CheckpointDirectory::WriteSlice(uint64_t attempt, const TrainingState& state) const {
  if (placement_.replica() != 0) return absl::OkStatus();
  const ShardId id = {{state.step, attempt}, placement_.shard_rank()};
  return WriteShard(path_ / ShardName(id), id, state);
}

absl::Status CheckpointDirectory::Publish(uint64_t attempt, const TrainingState& state) const {
  const Manifest manifest = {{state.step, attempt},
                             placement_.shard_world(),
                             state.optimizer.updates,
                             recipe_,
                             DescribeModel(parameters_)};
  // Ranks that each had a copy of the directory would have agreed on what they loaded.
  for (ShardId id = {manifest.id, 0}; id.index < manifest.shards; ++id.index) {
    if (std::error_code error; !fs::exists(path_ / ShardName(id), error)) {
      return RefuseDirectory(
          path_, absl::StrCat("lacks ", Quote(ShardName(id)), ", which rank ", id.index,
                              " has written. Every rank's --checkpoint must be one shared "
                              "directory"));
    }
  }
  return Replace(manifest);
}

void CheckpointDirectory::Sweep() const {
  // If the claim stands after both looks, they saw nothing of a later epoch's, however long this
  // process is frozen before it acts on them.
  const std::vector<ShardFile> shards = ListShards(path_);
  const absl::StatusOr<Manifest> manifest = ReadManifest(ManifestPath());
  if (!manifest.ok() || !claim_->Stands()) return;
  for (const auto& [path, id, draft] : shards) {
    if (id.checkpoint == manifest->id && id.checkpoint.step != 0) continue;
    // A draft may end anywhere, so only its name can vouch for it.
    if (draft || ReadShard(path, id, std::nullopt).ok()) unlink(path.c_str());
  }
}

}  // namespace gradcoord::trainer
