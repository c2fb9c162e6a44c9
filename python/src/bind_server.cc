// A coordinator inside the Python process.

#include <unistd.h>

#include <algorithm>
#include <memory>
#include <tuple>
#include <vector>

#include "bindings.h"
#include "gradcoord/proto/hosts.h"
#include "gradcoord/server/server.h"

namespace gradcoord::python {
namespace {

class HostedServer {
 public:
  HostedServer(const std::string& listen, const std::string& token)
      : server_(Blocking(
            // Each rank is told of whatever concerns it, so a log would only repeat that.
            [&] { return server::Server::Start(listen, {}, {.token = token, .log = false}); })),
        address_(server_->address()) {}
  HostedServer(const HostedServer&) = delete;
  HostedServer& operator=(const HostedServer&) = delete;
  ~HostedServer() { Take(); }

  const std::string& address() const { return address_; }
  int workers() const { return server_ ? server_->workers() : 0; }

  void Stop() {
    std::unique_ptr<server::Server> server = Take();
    const WithoutGil released;
    server.reset();
  }

 private:
  // In a forked child the threads and sockets are the parent's.
  std::unique_ptr<server::Server> Take() {
    if (getpid() != process_) std::ignore = server_.release();
    return std::move(server_);
  }

  std::unique_ptr<server::Server> server_;
  std::string address_;
  pid_t process_ = getpid();
};

// Where rank 0 should host a coordinator for `ranks`, which reach their launcher at `master_ip`.
std::string HostingAddress(const std::vector<nb::bytes>& ranks, const std::string& master_ip) {
  std::vector<std::string> networks(ranks.size());
  std::ranges::transform(ranks, networks.begin(), FromBytes);
  proto::EndpointChoice choice = proto::ChooseHostingEndpoint(networks, master_ip);
  if (choice.problem) Raise({ErrorKind::kUnavailable, *choice.problem});
  return std::move(choice.endpoint.ip);
}

}  // namespace

void BindServer(nb::module_& module) {
  nb::class_<HostedServer>(module, "Server")
      .def(nb::init<const std::string&, const std::string&>())
      .def("address", &HostedServer::address)
      .def("workers", &HostedServer::workers)
      .def("stop", &HostedServer::Stop);
  module.def("describe_host", [](const std::string& master_ip) {
    const std::string bytes = proto::DescribeHost(master_ip).SerializeAsString();
    return nb::bytes(bytes.data(), bytes.size());
  });
  module.def("hosting_address", &HostingAddress);
}

}  // namespace gradcoord::python
