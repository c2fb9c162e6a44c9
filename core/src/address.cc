#include "gradcoord/core/address.h"

#include <algorithm>
#include <cctype>

#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"

namespace gradcoord {

std::string Address::ToString() const {
  const bool ipv6 = host.find(':') != std::string::npos;
  return (ipv6 ? "[" + host + "]" : host) + ":" + std::to_string(port);
}

std::optional<Address> ParseAddress(std::string_view text) {
  text = Trim(text);
  const size_t colon = text.rfind(':');
  if (colon == std::string_view::npos) return std::nullopt;
  const std::optional<int> port = ParseInt(text.substr(colon + 1));
  if (!port || *port < 0 || *port > 65535) return std::nullopt;

  std::string_view host = text.substr(0, colon);
  const bool ipv6 = host.starts_with('[') && host.ends_with(']');
  if (ipv6) host = host.substr(1, host.size() - 2);
  const auto allowed = [&](unsigned char c) {
    return std::isalnum(c) != 0 || c == '.' || c == '-' || c == '_' ||
           (ipv6 && (c == ':' || c == '%'));
  };
  if (host.empty() || !std::all_of(host.begin(), host.end(), allowed)) return std::nullopt;
  return Address{std::string(host), *port};
}

std::optional<std::string> ParseAddresses(std::string_view text, std::vector<Address>& addresses) {
  addresses.clear();
  for (std::string_view rest = text; !Trim(rest).empty();) {
    const std::string_view entry = rest.substr(0, rest.find(','));
    rest.remove_prefix(std::min(entry.size() + 1, rest.size()));
    if (Trim(entry).empty()) continue;
    const std::optional<Address> address = ParseAddress(entry);
    if (!address) return BadAddress(entry);
    if (address->port == 0) {
      return "the address " + Quote(entry) +
             " has port 0; give the port that `gradcoord serve` printed";
    }
    if (addresses.size() == limits::kAddresses) {
      return "there are more than " + std::to_string(limits::kAddresses) + " addresses";
    }
    addresses.push_back(*address);
  }
  return addresses.empty() ? std::optional(BadAddress(text)) : std::nullopt;
}

std::string BadAddress(std::string_view text) {
  return "the address " + Quote(text) +
         " is not HOST:PORT with a port up to 65535, such as 127.0.0.1:7411 or [::1]:7411";
}

}  // namespace gradcoord
