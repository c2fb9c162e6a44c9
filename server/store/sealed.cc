#include "sealed.h"

#include <optional>

#include "absl/strings/numbers.h"
#include "gradcoord/core/files.h"
#include "gradcoord/credentials/digest.h"

namespace gradcoord::server {
namespace {

using credentials::Sha256Hex;

constexpr std::string_view kMagic = "gradcoord-store";
constexpr std::string_view kChecksum = "sha256";
constexpr std::string_view kNonce = "nonce";
constexpr size_t kFormat = 1;

std::string Line(std::string_view name, const std::string& value) {
  return std::string(name) + " " + value + "\n";
}

// Takes "NAME VALUE\n" off the front.
std::optional<std::string> TakeLine(std::string_view& bytes, std::string_view name) {
  const size_t end = bytes.find('\n');
  if (end == std::string_view::npos || !bytes.starts_with(std::string(name) + " ")) return {};
  std::string value(bytes.substr(name.size() + 1, end - name.size() - 1));
  bytes.remove_prefix(end + 1);
  return value;
}

std::optional<size_t> TakeNumber(std::string_view& bytes, std::string_view name) {
  size_t number = 0;
  if (!absl::SimpleAtoi(TakeLine(bytes, name).value_or(""), &number)) return {};
  return number;
}

absl::Status Corrupt(const std::string& why) { return absl::DataLossError("is corrupt: " + why); }

}  // namespace

Sealed Seal(std::span<const std::string_view> names, std::span<const std::string> values) {
  std::string body = Line(kNonce, RandomHex());
  for (size_t i = 0; i < names.size(); ++i) {
    body += Line(names[i], std::to_string(values[i].size())) + values[i] + "\n";
  }
  const std::string checksum = Sha256Hex(body);
  return {Line(kMagic, std::to_string(kFormat)) + Line(kChecksum, checksum) + body, checksum};
}

absl::StatusOr<Unsealed> Unseal(std::span<const std::string_view> names, std::string_view bytes) {
  if (bytes.empty()) return Corrupt("it is empty");
  const size_t format = TakeNumber(bytes, kMagic).value_or(0);
  if (format == 0) return Corrupt("it does not begin as a store's file does");
  if (format > kFormat) {
    return absl::DataLossError("is from a later release: it has format " + std::to_string(format) +
                               ", and this one reads " + std::to_string(kFormat));
  }
  Unsealed unsealed{.checksum = TakeLine(bytes, kChecksum).value_or("")};
  if (unsealed.checksum != Sha256Hex(bytes)) return Corrupt("its checksum does not match");
  TakeLine(bytes, kNonce);
  for (const std::string_view name : names) {
    const std::optional<size_t> size = TakeNumber(bytes, name);
    if (!size || *size >= bytes.size()) return Corrupt("it has no " + std::string(name));
    unsealed.values.emplace_back(bytes.substr(0, *size));
    bytes.remove_prefix(*size + 1);
  }
  return unsealed;
}

}  // namespace gradcoord::server
