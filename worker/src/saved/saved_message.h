#pragma once

#include <climits>
#include <span>
#include <string>

#include "gradcoord/v1/saved.pb.h"
#include "gradcoord/worker/saved_file.h"

// A saved file's first section is a message that describes it.
namespace gradcoord::worker {

class LayoutStep;

inline SavedFile::Section SectionOf(const std::string& bytes) {
  return std::as_bytes(std::span(bytes));
}

inline absl::Status ParseDescription(const SavedFile& file,
                                     google::protobuf::MessageLite& message) {
  const std::span<const SavedFile::Section> sections = file.sections();
  if (!sections.empty() && sections[0].size() <= INT_MAX &&
      message.ParseFromArray(sections[0].data(), static_cast<int>(sections[0].size()))) {
    return absl::OkStatus();
  }
  return file.Refuse("it is corrupt: its description does not parse");
}

v1::SavedLayout DescribeLayout(const LayoutStep& layout_step);

// Why a rank in another place cannot use the layout, or nothing.
std::optional<std::string> CheckPlace(const v1::SavedLayout& saved, int rank, int world_size);

}  // namespace gradcoord::worker
