#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace gradcoord {

struct Address {
  std::string host;  // A name, or an IP address without brackets.
  int port = 0;

  std::string ToString() const;
};

// Reads HOST:PORT or [IPV6]:PORT, ignoring spaces around it.
std::optional<Address> ParseAddress(std::string_view text);

// Reads addresses with commas between them. Says why it cannot, or nothing.
std::optional<std::string> ParseAddresses(std::string_view text, std::vector<Address>& addresses);

// The message for a `text` that ParseAddress refused.
std::string BadAddress(std::string_view text);

}  // namespace gradcoord
