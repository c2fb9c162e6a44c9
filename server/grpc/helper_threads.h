#pragma once

#include <condition_variable>
#include <functional>
#include <thread>
#include <vector>

#include "server_mutex.h"

namespace gradcoord::server {

// Threads that help the server's first, for as long as they are wanted. A thread that waits in a
// completion queue slows a small job's rounds, so the unwanted sleep outside it. The server's first
// thread owns them, and alone calls this class.
class HelperThreads {
 public:
  // Each calls `turn` again and again. It must return several times a second.
  HelperThreads(ServerMutex& mutex, std::function<void(ServerLock&)> turn);
  ~HelperThreads();  // Without the lock.

  // With the lock. If the system has no more threads, those at hand do the work.
  void Want(size_t helpers);

 private:
  void Work(size_t index);

  ServerMutex& mutex_;
  const std::function<void(ServerLock&)> turn_;
  std::condition_variable_any changed_;
  std::vector<std::thread> threads_;
  size_t wanted_ = 0;
  bool stopping_ = false;
};

}  // namespace gradcoord::server
