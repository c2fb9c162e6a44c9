#pragma once

#include <atomic>
#include <chrono>
#include <mutex>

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
  // Not by the steady clock: older thread sanitizers miss a lock that is taken that way.
  bool try_lock_until(std::chrono::system_clock::time_point time) {
    ++waiting_;
    const bool locked = mutex_.try_lock_until(time);
    --waiting_;
    return locked;
  }
  void unlock() { mutex_.unlock(); }

  // Mutexes are not fair, so work that can wait must look for itself.
  bool contended() const { return waiting_ > 0; }

 private:
  static constexpr std::chrono::microseconds kSpin{20};

  std::timed_mutex mutex_;
  std::atomic<int> waiting_ = 0;
};

using ServerLock = std::unique_lock<ServerMutex>;

}  // namespace gradcoord::server
