// A coordinator inside the Python process.

#include <unistd.h>

#include <memory>
#include <tuple>

#include "bindings.h"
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

}  // namespace

void BindServer(nb::module_& module) {
  nb::class_<HostedServer>(module, "Server")
      .def(nb::init<const std::string&, const std::string&>())
      .def("address", &HostedServer::address)
      .def("workers", &HostedServer::workers)
      .def("stop", &HostedServer::Stop);
}

}  // namespace gradcoord::python
