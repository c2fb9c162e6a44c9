#include "gradcoord/proto/grpc_fork.h"

#include <grpc/grpc.h>
#include <grpc/support/log.h>
#include <grpcpp/version_info.h>
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <mutex>
#include <thread>

namespace gradcoord::proto {
namespace {

using Clock = std::chrono::steady_clock;

// The program may use gRPC itself, and then its threads never end.
constexpr auto kLongestShutdown = std::chrono::seconds(1);

std::atomic<int> uses = 0;
std::atomic<Clock::time_point> shutdown_ends;

// gRPC has no call that says whether its pool has gone.
bool HasGrpcThreads() {
  std::error_code error;
  for (std::filesystem::directory_iterator task("/proc/self/task", error), end; task != end;
       task.increment(error)) {
    std::string name;
    std::ifstream(task->path() / "comm") >> name;
    if (name == "event_engine" || name == "lifeguard") return true;
  }
  return false;
}

void AwaitShutdown() {
  while (uses == 0 && Clock::now() < shutdown_ends.load() &&
         (grpc_is_initialized() != 0 || HasGrpcThreads())) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

}  // namespace

GrpcUse::GrpcUse() {
  static std::once_flag once;
  std::call_once(once, [] {
    pthread_atfork(AwaitShutdown, nullptr, nullptr);
    // Later releases log through Abseil, whose settings belong to the application.
#if GRPC_CPP_VERSION_MAJOR == 1 && GRPC_CPP_VERSION_MINOR < 65
    if (std::getenv("GRPC_VERBOSITY") == nullptr) gpr_set_log_function([](gpr_log_func_args*) {});
#endif
  });
  ++uses;
}

GrpcUse::~GrpcUse() {
  shutdown_ends = Clock::now() + kLongestShutdown;
  --uses;
}

std::optional<std::string> CheckGrpcAfterFork() {
  static std::atomic<pid_t> user = 0;
  if (user != 0 && user != getpid() && grpc_is_initialized() != 0) {
    return "this process was forked from one that was using gradcoord, and gRPC does not survive "
           "a fork. Start it with `spawn` or `forkserver`, or fork before connecting";
  }
  user = getpid();
  return std::nullopt;
}

}  // namespace gradcoord::proto
