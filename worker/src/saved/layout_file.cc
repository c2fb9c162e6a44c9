// Saving a layout, and declaring a saved one.

#include <utility>

#include "absl/strings/str_format.h"
#include "gradcoord/proto/convert.h"
#include "gradcoord/worker/group.h"
#include "saved/saved_message.h"
#include "step/layout_step.h"

namespace gradcoord {
namespace {

constexpr SavedFile::Format kFormat{"layout", 1};

absl::StatusOr<std::vector<Shard>> ReadShards(const std::filesystem::path& path, int rank,
                                              int world_size) {
  const absl::StatusOr<SavedFile> file = SavedFile::Read(path, kFormat);
  if (!file.ok()) return file.status();
  v1::SavedLayout saved;
  std::optional<std::string> problem = worker::ParseDescription(*file, saved);
  std::vector<Shard> shards;
  for (const v1::Shard& shard : saved.shards()) shards.push_back(proto::Decode(shard));
  if (!problem) problem = worker::CheckPlace(saved, rank, world_size);
  if (!problem) problem = CheckShards(shards);
  if (problem) return file->Refuse(*problem);
  return shards;
}

}  // namespace

v1::SavedLayout worker::DescribeLayout(int rank, int world_size, std::span<const Shard> shards) {
  v1::SavedLayout saved;
  saved.set_rank(rank);
  saved.set_world_size(world_size);
  for (const Shard& shard : shards) proto::Encode(shard, *saved.add_shards());
  return saved;
}

std::optional<std::string> worker::CheckPlace(const v1::SavedLayout& saved, int rank,
                                              int world_size) {
  if (saved.rank() == rank && saved.world_size() == world_size) return std::nullopt;
  return absl::StrFormat("it was saved by rank %d of %d, and this is rank %d of %d", saved.rank(),
                         saved.world_size(), rank, world_size);
}

absl::Status Layout::Save(const std::filesystem::path& path) const {
  const worker::Channel& channel = step_->channel();
  const std::string bytes =
      worker::DescribeLayout(channel.rank, channel.world_size, shards()).SerializeAsString();
  const SavedFile::Section section = worker::SectionOf(bytes);
  return SavedFile::Write(path, kFormat, {&section, 1});
}

absl::StatusOr<Layout> Group::RestoreLayout(const std::filesystem::path& path) {
  absl::StatusOr<std::vector<Shard>> shards = ReadShards(path, rank(), world_size());
  if (!shards.ok()) return Abort(std::string{shards.status().message()});
  return Declare(*std::move(shards));
}

}  // namespace gradcoord
