#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace gradcoord::trainer {

// The documents of a text. A document is a line that is not blank, without its trailing white
// space; a longer line than kDocumentBytes is cut into several. The process loads one at its start.
// It never changes, so any thread may read it.
class Corpus {
 public:
  static constexpr size_t kDocumentBytes = 256;
  static constexpr size_t kFileBytes = size_t{1} << 30;

  // Any bytes, up to kFileBytes. Line ends and byte-order marks leave no trace, and UTF-16 or
  // UTF-32 that starts with a mark is read as the same text in UTF-8.
  explicit Corpus(std::string bytes);

  // Refuses what is not a readable regular file of text, with at least one document.
  static absl::StatusOr<Corpus> Load(const std::string& path);

  size_t size() const { return ends_.size(); }
  std::string_view operator[](size_t index) const;

  size_t bytes() const { return text_.size(); }

  // A hash of the documents, for ranks to compare. It is the same on every machine.
  uint64_t Fingerprint() const;

 private:
  std::string text_;            // The documents, back to back.
  std::vector<uint32_t> ends_;  // Where each ends in `text_`.
};

}  // namespace gradcoord::trainer
