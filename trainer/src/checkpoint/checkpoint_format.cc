#include "checkpoint/checkpoint_format.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "gradcoord/core/files.h"
#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "gradcoord/worker/saved_file.h"

namespace gradcoord::trainer {
namespace {

using Section = SavedFile::Section;

constexpr SavedFile::Format kManifestFormat = {"checkpoint", 1};
constexpr SavedFile::Format kShardFormat = {"checkpoint shard", 1};
constexpr char kMisfit[] = "it is corrupt: its sections are not those of its version";

// These are written as they lie in memory. SavedFile checks the byte order.
static_assert(sizeof(Counters) == 32 && sizeof(ShardId) == 24 && sizeof(Recipe) == 40);

// False unless the section fills `values` exactly.
template <typename Plain>
bool Take(Section section, std::span<Plain> values) {
  if (section.size() != values.size_bytes()) return false;
  std::copy(section.begin(), section.end(), std::as_writable_bytes(values).begin());
  return true;
}

}  // namespace

std::string ShardName(const ShardId& id) {
  return absl::StrFormat("shard-%d-%016x-%d.gcd", id.checkpoint.step, id.checkpoint.attempt,
                         id.index);
}

std::optional<ShardId> ParseShardName(const std::string& name) {
  const std::vector<std::string> parts = absl::StrSplit(name, '-');
  if (parts.size() != 4) return std::nullopt;
  const ShardId id = {
      {std::strtoll(parts[1].c_str(), nullptr, 10), std::strtoull(parts[2].c_str(), nullptr, 16)},
      std::strtoll(parts[3].c_str(), nullptr, 10)};
  return ShardName(id) == name ? std::optional(id) : std::nullopt;
}

std::string DescribeModel(std::span<const Shard> parameters) {
  std::string text;
  for (const Shard& parameter : parameters) {
    absl::StrAppend(&text, text.empty() ? "" : "; ", parameter.name, " ",
                    FormatShape(parameter.shape));
  }
  return text;
}

absl::Status WriteManifest(const std::filesystem::path& directory, const Manifest& manifest) {
  return SavedFile::Write(directory / kManifestName, kManifestFormat,
                          std::array{BytesOf(manifest.counters), BytesOf(manifest.recipe),
                                     std::as_bytes(std::span(manifest.model))});
}

absl::StatusOr<Manifest> ReadManifest(const std::filesystem::path& directory) {
  const absl::StatusOr<SavedFile> file =
      SavedFile::Read(directory / kManifestName, kManifestFormat);
  if (!file.ok()) return file.status();
  const std::span<const Section> sections = file->sections();
  Manifest manifest;
  if (sections.size() != 3 || !Take(sections[0], std::span(&manifest.counters, 1)) ||
      !Take(sections[1], std::span(&manifest.recipe, 1))) {
    return file->Refuse(kMisfit);
  }
  const auto [id, shards, updates] = manifest.counters;
  if (updates < 0 || updates > id.step || shards < 0 || shards > limits::kWorldSize ||
      (shards == 0) != (id.step == 0)) {
    return file->Refuse(absl::StrCat("it is corrupt: it counts ", id.step, " steps, ", updates,
                                     " updates and ", shards, " shards"));
  }
  manifest.model.assign(reinterpret_cast<const char*>(sections[2].data()), sections[2].size());
  return manifest;
}

absl::Status WriteShard(const std::filesystem::path& directory, const ShardId& id,
                        const TrainingState& slice) {
  std::vector<Section> sections = {BytesOf(id)};
  for (const auto& array : slice.arrays) sections.push_back(std::as_bytes(std::span(array)));
  return SavedFile::Write(directory / ShardName(id), kShardFormat, sections);
}

absl::StatusOr<TrainingState> ReadShard(const std::filesystem::path& directory, const ShardId& id,
                                        std::optional<int64_t> elements) {
  const absl::StatusOr<SavedFile> file = SavedFile::Read(directory / ShardName(id), kShardFormat);
  if (!file.ok()) return file.status();
  const std::span<const Section> sections = file->sections();
  ShardId found;
  if (sections.size() != 4 || !Take(sections[0], std::span(&found, 1))) {
    return file->Refuse(kMisfit);
  }
  if (found != id) {
    return file->Refuse(absl::StrCat(
        found.checkpoint == id.checkpoint ? "it is another shard" : "it is from another checkpoint",
        ", and was written as ", Quote(ShardName(found))));
  }
  const size_t size = elements.value_or(sections[1].size() / sizeof(float));
  TrainingState slice;
  slice.arrays.fill(std::vector<float>(size));
  for (size_t i = 0; i < slice.arrays.size(); ++i) {
    if (const Section section = sections[i + 1]; !Take(section, std::span(slice.arrays[i]))) {
      return file->Refuse(absl::StrCat("it is corrupt: an array has ", section.size(),
                                       " bytes; expected ", size * sizeof(float)));
    }
  }
  return slice;
}

}  // namespace gradcoord::trainer
