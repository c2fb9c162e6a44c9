#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

// The contents of a store's file: a format version, a checksum, and named fields.
//
//     gradcoord-store 1
//     sha256 CHECKSUM OF ALL THAT FOLLOWS
//     nonce RANDOM
//     NAME SIZE
//     VALUE, of SIZE bytes
namespace gradcoord::server {

struct Sealed {
  std::string bytes;
  std::string checksum;  // Different each time, even for the same fields.
};

struct Unsealed {
  std::vector<std::string> values;
  std::string checksum;
};

Sealed Seal(std::span<const std::string_view> names, std::span<const std::string> values);

// The error is DataLoss, and its message goes on from the file's name: "is corrupt: ...".
absl::StatusOr<Unsealed> Unseal(std::span<const std::string_view> names, std::string_view bytes);

}  // namespace gradcoord::server
