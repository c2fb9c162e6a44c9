#pragma once

#include <openssl/sha.h>

#include <array>
#include <string>
#include <string_view>

#include "absl/strings/escaping.h"
#include "gradcoord/core/check.h"

namespace gradcoord::credentials {

// In 64 lower-case digits. The stores make their names and checksums from these.
inline std::string Sha256Hex(std::string_view bytes) {
  std::array<unsigned char, SHA256_DIGEST_LENGTH> digest{};
  const auto* data = reinterpret_cast<const unsigned char*>(bytes.data());
  GRADCOORD_CHECK(SHA256(data, bytes.size(), digest.data()) != nullptr);
  return absl::BytesToHexString({reinterpret_cast<const char*>(digest.data()), digest.size()});
}

}  // namespace gradcoord::credentials
