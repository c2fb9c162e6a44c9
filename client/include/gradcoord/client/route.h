#pragma once

#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "gradcoord/core/address.h"

namespace gradcoord::client {

// Which coordinator the next stream goes to: the given addresses in turn, or a standby's leader.
// Its Link owns it. Not thread-safe.
class Route {
 public:
  struct Target {
    Address address;
    Address given;  // The address that led there, whose name a certificate must have.
  };

  // As JobOptions::address. Malformed text gives one empty address.
  explicit Route(std::string_view addresses) {
    if (ParseAddresses(addresses, addresses_)) addresses_.assign(1, Address{});
  }

  Target target() const { return {leader_.value_or(addresses_[index_]), addresses_[index_]}; }
  size_t size() const { return addresses_.size(); }

  // Goes on to the next address, or back from a leader to the address that named it.
  void Advance() {
    if (!std::exchange(leader_, std::nullopt)) index_ = (index_ + 1) % addresses_.size();
  }

  // Follows one standby, but not a chain of them. Returns whether it did.
  bool Redirect(std::string_view leader) {
    if (leader_) return false;
    leader_ = ParseAddress(leader);
    return leader_.has_value();
  }

 private:
  std::vector<Address> addresses_;
  size_t index_ = 0;
  std::optional<Address> leader_;
};

}  // namespace gradcoord::client
