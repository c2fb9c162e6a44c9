#pragma once

#include <climits>
#include <optional>
#include <span>
#include <string>

#include "gradcoord/worker/saved_window.h"

// What the readers of saved files share. Those that check something say what is wrong, or nothing.
namespace gradcoord::worker {

inline SavedFile::Section SectionOf(const std::string& bytes) {
  return std::as_bytes(std::span(bytes));
}

inline bool Parse(SavedFile::Section section, google::protobuf::MessageLite& message) {
  return section.size() <= INT_MAX &&
         message.ParseFromArray(section.data(), static_cast<int>(section.size()));
}

// A file's first section is a message that describes it.
inline std::optional<std::string> ParseDescription(const SavedFile& file,
                                                   google::protobuf::MessageLite& message) {
  if (!file.sections().empty() && Parse(file.sections()[0], message)) return std::nullopt;
  return "it is corrupt: its description does not parse";
}

inline std::string Differs(const std::string& what, const std::string& saved,
                           const std::string& own) {
  return what + " is " + saved + " in the file, but " + own + " here";
}

// Only a rank in the same place can use a layout.
std::optional<std::string> CheckPlace(const v1::SavedLayout& saved, int rank, int world_size);

// Fills in `loaded.saved` and `loaded.tensors` from version 1 of a Stepper's file.
std::optional<std::string> ReadJsonWindow(const v1::SavedWindow& form, LoadedWindow& loaded);

}  // namespace gradcoord::worker
