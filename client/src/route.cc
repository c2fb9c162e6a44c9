#include "gradcoord/client/route.h"

namespace gradcoord::client {

Route::Route(std::string_view addresses) {
  if (ParseAddresses(addresses, addresses_)) addresses_.assign(1, Address{});
  target_ = {addresses_[0], addresses_[0]};
}

void Route::Advance() {
  if (!redirected_) index_ = (index_ + 1) % addresses_.size();
  redirected_ = false;
  target_ = {addresses_[index_], addresses_[index_]};
}

bool Route::Redirect(std::string_view leader) {
  const std::optional<Address> address = ParseAddress(leader);
  if (!address || redirected_) return false;
  redirected_ = true;
  target_.address = *address;
  return true;
}

}  // namespace gradcoord::client
