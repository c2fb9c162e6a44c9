#include "helper_threads.h"

#include <system_error>
#include <utility>

namespace gradcoord::server {

HelperThreads::HelperThreads(ServerMutex& mutex, std::function<void(ServerLock&)> turn)
    : mutex_(mutex), turn_(std::move(turn)) {}

HelperThreads::~HelperThreads() {
  {
    const ServerLock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void HelperThreads::Want(size_t helpers) {
  if (stopping_ || std::exchange(wanted_, helpers) >= helpers) return;
  changed_.notify_all();
  try {
    while (threads_.size() < helpers)
      threads_.emplace_back(&HelperThreads::Work, this, threads_.size());
  } catch (const std::system_error&) {
    wanted_ = threads_.size();  // The next call tries again.
  }
}

void HelperThreads::Work(size_t index) {
  ServerLock lock(mutex_);
  while (!stopping_) {
    if (index < wanted_) {
      turn_(lock);
    } else {
      changed_.wait(lock);
    }
  }
}

}  // namespace gradcoord::server
