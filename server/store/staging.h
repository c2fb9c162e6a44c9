#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string_view>
#include <system_error>

#include "absl/status/statusor.h"
#include "gradcoord/core/descriptor.h"

namespace gradcoord::server {

using Path = std::filesystem::path;

// "cannot VERB PATH: the system's words", as Unavailable.
absl::Status FileError(std::string_view verb, const Path& path, std::error_code error);

// Compare-and-swap on files, among processes, with no lock that a frozen one could keep.
//
// A writer puts a claim in the staging folder, deletes all other claims to the same file, checks
// the file, and commits by a rename that needs its claim to exist. Of two that race, the later sees
// either the other's claim, and voids it, or the other's result. The directory store owns it. It
// keeps no state, so any thread may call it.
class Staging {
 public:
  using Check = std::function<absl::Status()>;

  explicit Staging(Path folder) : folder_(std::move(folder)) {}

  // Gives `target` these contents, or removes it, if `check` passes and nobody has changed it
  // since. The change is on the disk when this returns.
  absl::Status Swap(const Path& target, std::optional<std::string_view> contents,
                    const Check& check) const;

  // As a removal by Swap, but what was removed is then at `destination`.
  absl::Status Move(const Path& target, const Path& destination, const Check& check) const;

  // Makes an empty `target` that is locked from its first instant until the descriptor is closed.
  absl::StatusOr<Descriptor> CreateLocked(const Path& target) const;

  // Deletes what dead writers left. A live one only has to try again.
  void Sweep() const;

 private:
  struct Change {
    std::optional<std::string_view> contents;
    Path destination;  // For what is removed, if it is to be kept.
  };

  Path NewClaim(const Path& target) const;
  absl::Status Apply(const Path& target, const Change& change, const Check& check) const;
  // False if a rival voided the claim.
  absl::StatusOr<bool> TryApply(const Path& target, const Change& change, const Check& check) const;

  Path folder_;
};

}  // namespace gradcoord::server
