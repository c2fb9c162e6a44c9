#include "cpu/thread_pool.h"

#include <pthread.h>
#include <unistd.h>

#include <condition_variable>
#include <csignal>
#include <mutex>
#include <system_error>
#include <thread>
#include <tuple>
#include <vector>

#include "cpu/torch_team.h"

namespace gradcoord::kernels::cpu {

class ThreadPool::Helpers {
 public:
  ~Helpers() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    invited_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

  bool inherited() const { return process_ != getpid(); }
  const TorchTeam& torch() const { return torch_; }

  void Run(int helpers, void (*function)(const void*), const void* context) {
    if (static_cast<int>(threads_.size()) < helpers) Start(helpers);
    {
      const std::lock_guard lock(mutex_);
      function_ = function;
      context_ = context;
      invitations_ = helpers;
    }
    if (helpers < static_cast<int>(threads_.size())) {
      for (int i = 0; i < helpers; ++i) invited_.notify_one();
    } else {
      invited_.notify_all();
    }
    function(context);
    std::unique_lock lock(mutex_);
    invitations_ = 0;
    finished_.wait(lock, [this] { return working_ == 0; });
  }

 private:
  void Start(int helpers) {
    // Threads inherit the mask, which leaves the program's signals to the program's own threads.
    sigset_t blocked;
    sigset_t previous;
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGILL, SIGFPE}) sigdelset(&blocked, fault);
    pthread_sigmask(SIG_SETMASK, &blocked, &previous);
    try {
      while (static_cast<int>(threads_.size()) < helpers) threads_.emplace_back([this] { Help(); });
    } catch (const std::system_error&) {
      // Out of threads. Those that exist do the work.
    }
    pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  }

  void Help() {
    std::unique_lock lock(mutex_);
    while (true) {
      invited_.wait(lock, [this] { return stopping_ || invitations_ > 0; });
      if (stopping_) return;
      --invitations_;
      ++working_;
      lock.unlock();
      function_(context_);
      lock.lock();
      invitations_ = 0;  // A call returns only when no work is left to take.
      if (--working_ == 0) finished_.notify_one();
    }
  }

  const pid_t process_ = getpid();
  const TorchTeam torch_;
  std::vector<std::thread> threads_;

  std::mutex mutex_;  // Guards changes to everything below.
  std::condition_variable invited_;
  std::condition_variable finished_;
  void (*function_)(const void*) = nullptr;
  const void* context_ = nullptr;
  int invitations_ = 0;
  int working_ = 0;
  bool stopping_ = false;
};

ThreadPool::ThreadPool(int threads) : threads_(threads) {}

ThreadPool::~ThreadPool() { AbandonIfForked(); }

void ThreadPool::Run(int helpers, void (*function)(const void*), const void* context) {
  if (helpers <= 0) return function(context);
  AbandonIfForked();
  if (!helpers_) helpers_ = std::make_unique<Helpers>();
  // By default torch has one thread for a core's two hardware threads, which is enough.
  if (const int team = helpers_->torch().size();
      team > 1 && team <= threads_ && 2 * team > helpers) {
    return helpers_->torch().Run(function, context);
  }
  helpers_->Run(helpers, function, context);
}

// A child has none of the threads, so joining them, or destroying what they wait on, would hang.
void ThreadPool::AbandonIfForked() {
  if (helpers_ && helpers_->inherited()) std::ignore = helpers_.release();
}

}  // namespace gradcoord::kernels::cpu
