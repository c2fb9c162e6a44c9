#pragma once

#include <functional>
#include <memory>

namespace gradcoord::kernels::cpu {

// Threads that help the caller through a shared list of work. They start when first needed and
// sleep in between, unless PyTorch has about as many to lend. A forked child can use or destroy its
// copy. One call at a time.
class ThreadPool {
 public:
  // `threads` is the most that may run at once, with the caller's.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  // Calls work(lane) here and on about `helpers` other threads, and returns when all those calls
  // have. A thread has the same lane in like calls, and the caller's is 0. A helper that wakes
  // late, or cannot be started, is left out: any one call must be able to do all the work.
  void Run(int helpers, const std::function<void(int)>& work);

 private:
  class Helpers;

  void AbandonIfForked();

  const int threads_;
  std::unique_ptr<Helpers> helpers_;
};

}  // namespace gradcoord::kernels::cpu
