#include "cpu/thread_pool.h"

#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <csignal>
#include <mutex>
#include <stop_token>
#include <system_error>
#include <thread>
#include <tuple>
#include <vector>

#include "cpu/torch_team.h"

namespace gradcoord::kernels::cpu {

class ThreadPool::Helpers {
 public:
  bool inherited() const { return process_ != getpid(); }
  const TorchTeam& torch() const { return torch_; }

  void Run(int helpers, const std::function<void(int)>& work) {
    if (std::ssize(threads_) < helpers) Start(helpers);
    {
      const std::lock_guard lock(mutex_);
      work_ = &work;
      invitations_ = helpers;
    }
    if (helpers < std::ssize(threads_)) {
      for (int i = 0; i < helpers; ++i) invited_.notify_one();
    } else {
      invited_.notify_all();
    }
    work(0);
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
      while (std::ssize(threads_) < helpers) {
        const int lane = static_cast<int>(threads_.size()) + 1;
        threads_.emplace_back([this, lane](const std::stop_token& stop) { Help(stop, lane); });
      }
    } catch (const std::system_error&) {
      // Out of threads. Those that exist do the work.
    }
    pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  }

  void Help(const std::stop_token& stop, int lane) {
    std::unique_lock lock(mutex_);
    while (invited_.wait(lock, stop, [this] { return invitations_ > 0; })) {
      --invitations_;
      ++working_;
      lock.unlock();
      (*work_)(lane);
      lock.lock();
      invitations_ = 0;  // A call returns only when no work is left to take.
      if (--working_ == 0) finished_.notify_one();
    }
  }

  const pid_t process_ = getpid();
  const TorchTeam torch_;

  std::mutex mutex_;  // Guards changes to the work and the counts.
  std::condition_variable_any invited_;
  std::condition_variable finished_;
  const std::function<void(int)>* work_ = nullptr;
  int invitations_ = 0;
  int working_ = 0;

  std::vector<std::jthread> threads_;  // Last, so that they stop before the rest is destroyed.
};

ThreadPool::ThreadPool(int threads) : threads_(threads) {}

ThreadPool::~ThreadPool() { AbandonIfForked(); }

void ThreadPool::Run(int helpers, const std::function<void(int)>& work) {
  AbandonIfForked();
  if (!helpers_) helpers_ = std::make_unique<Helpers>();
  // By default torch has one thread for a core's two hardware threads, which is enough.
  if (const int team = helpers_->torch().size();
      team > 1 && team <= threads_ && 2 * team > helpers) {
    return helpers_->torch().Run(std::max(helpers + 1, team), work);
  }
  helpers_->Run(helpers, work);
}

// A child has none of the threads, so joining them, or destroying what they wait on, would hang.
void ThreadPool::AbandonIfForked() {
  if (helpers_ && helpers_->inherited()) std::ignore = helpers_.release();
}

}  // namespace gradcoord::kernels::cpu
