#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace gradcoord::server {

// The server's one lock. A thread holds it except while it is inside gRPC, where most time goes.
class ServerMutex {
 public:
  void lock() {
    if (mutex_.try_lock()) return;
    ++waiting_;
    // It is held for microseconds, which is less than falling asleep and waking takes.
    const auto until = std::chrono::steady_clock::now() + kSpin;
    bool locked = false;
    while (!locked && std::chrono::steady_clock::now() < until) locked = mutex_.try_lock();
    if (!locked) mutex_.lock();
    --waiting_;
  }
  void unlock() { mutex_.unlock(); }

  // Mutexes are not fair, so work that can wait must look for itself.
  bool contended() const { return waiting_ > 0; }

 private:
  static constexpr std::chrono::microseconds kSpin{20};

  std::mutex mutex_;
  std::atomic<int> waiting_ = 0;
};

using ServerLock = std::unique_lock<ServerMutex>;

// Threads that help the server's first, for as long as they are wanted. A thread that waits in a
// completion queue slows a small job's rounds, so the unwanted sleep outside it.
class Crew {
 public:
  // Each calls `turn` again and again. It must return several times a second.
  Crew(ServerMutex& mutex, std::function<void(ServerLock&)> turn);
  ~Crew();  // Without the lock.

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
