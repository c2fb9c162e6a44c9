#include "hosted_coordinator.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <future>
#include <mutex>
#include <thread>

#include "gradcoord/core/address.h"
#include "gradcoord/worker/hosting.h"

namespace gradcoord {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// The coordinators whose own rank has left, and when they must stop waiting for the others.
std::atomic<int> retiring = 0;
std::atomic<Clock::time_point> stop_by = Clock::time_point::max();

void Retire(server::Server* server) {
  // Registered this late, it runs before the destructors of the statics that a coordinator uses.
  static std::once_flag hooked;
  std::call_once(hooked, [] {
    std::atexit(FinishHosting);
    pthread_atfork(nullptr, nullptr, [] { retiring = 0; });
  });
  ++retiring;
  std::packaged_task<void()> stop([server] {
    for (auto pause = 1ms; server->workers() > 0 && Clock::now() < stop_by.load(); pause *= 2) {
      pause = std::min(pause, 100ms);
      std::this_thread::sleep_for(pause);
    }
    delete server;
    --retiring;
  });
  const std::future<void> stopped = stop.get_future();
  std::thread(std::move(stop)).detach();
  stopped.wait_for(1s);
}

}  // namespace

absl::StatusOr<std::shared_ptr<server::Server>> worker::HostCoordinator(const std::string& ip,
                                                                        const std::string& token) {
  // Each rank is told of whatever concerns it, so a log would only repeat that.
  auto server =
      server::Server::Start(Address{ip, 0}.ToString(), {}, {.token = token, .log = false});
  if (!server.ok()) return ToStatus({ErrorKind::kUnavailable, Describe(server.status())});
  return std::shared_ptr<server::Server>(server->release(), [owner = getpid()](auto* dropped) {
    // In a forked child the threads and sockets are the parent's.
    if (getpid() == owner) Retire(dropped);
  });
}

void FinishHosting() {
  stop_by = Clock::now() + 5s;
  while (retiring > 0) std::this_thread::sleep_for(1ms);
  stop_by = Clock::time_point::max();
}

}  // namespace gradcoord
