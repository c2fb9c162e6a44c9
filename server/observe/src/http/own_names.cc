#include "http/own_names.h"

#include <netdb.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/strip.h"
#include "gradcoord/core/address.h"
#include "gradcoord/core/network.h"
#include "gradcoord/core/socket_address.h"

namespace gradcoord::observe {
namespace {

std::string Folded(const std::string& name) {
  return absl::AsciiStrToLower(absl::StripSuffix(name, "."));
}

// As `hostname --fqdn` finds it.
std::string FullName(const std::string& name) {
  const addrinfo hints = {.ai_flags = AI_CANONNAME};
  addrinfo* found = nullptr;
  if (getaddrinfo(name.c_str(), nullptr, &hints, &found) != 0) return name;
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> entries(found, freeaddrinfo);
  return found->ai_canonname != nullptr ? found->ai_canonname : name;
}

}  // namespace

OwnNames::OwnNames(const std::string& listen, const HttpOptions& options) : gate_(options.gate) {
  std::array<char, NI_MAXHOST> buffer{};
  gethostname(buffer.data(), buffer.size() - 1);
  const std::string machine = Folded(buffer.data());
  const std::string host = ParseAddress(listen).value_or(Address()).host;
  names_ = {"localhost", Folded(host), machine, machine.substr(0, machine.find('.'))};
  if (!std::ranges::all_of(LookUpHost(host).ips, IsLoopback)) {
    names_.insert(Folded(FullName(machine)));
  }
  for (const std::string& name : options.names) names_.insert(Folded(name));
}

bool OwnNames::Has(std::string_view header) const {
  if (header.empty()) return true;  // HTTP/1.0, and so not a browser.
  std::optional<Address> address = ParseAddress(header);
  if (!address) address = ParseAddress(std::string{header} + ":0");
  if (!address) return false;
  const std::string name = Folded(address->host);
  // Nobody else can decide where an IP address leads, or a name under localhost.
  return SocketAddress::Parse(name) || name.ends_with(".localhost") || names_.contains(name) ||
         (gate_ != nullptr && gate_->IsCertifiedFor(name));
}

}  // namespace gradcoord::observe
