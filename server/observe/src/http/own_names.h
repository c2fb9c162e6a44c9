#pragma once

#include <memory>
#include <set>
#include <string>
#include <string_view>

#include "gradcoord/observe/http_server.h"

namespace gradcoord::observe {

// The names by which a request may call this server. Any web site can point a name of its own at
// this address, and a visitor's browser would then let it read the page; only the Host header shows
// that. The Site owns it. It never changes, so any thread may ask it.
class OwnNames {
 public:
  // `listen` is the server's HOST:PORT. Beyond loopback, this looks up the machine's full name.
  OwnNames(const std::string& listen, const HttpOptions& options);

  // `header` is HOST or HOST:PORT. Any port will do, since a tunnel has its own.
  bool Has(std::string_view header) const;

 private:
  std::set<std::string> names_;
  std::shared_ptr<const access::Gate> gate_;  // Its certificate may change. Null if there is none.
};

}  // namespace gradcoord::observe
