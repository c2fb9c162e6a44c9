#include "log_queue.h"

#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <string_view>
#include <thread>
#include <utility>

#include "gradcoord/core/text.h"
#include "messages.h"

namespace gradcoord::cli {
namespace {

constexpr size_t kQueuedBytes = size_t{1} << 20;

// Not through stdio, whose lock a blocked writer would hold against the process's exit.
void WriteAll(std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = write(STDERR_FILENO, text.data(), text.size());
    if (written < 0 && errno != EINTR) return;
    if (written > 0) text.remove_prefix(written);
  }
}

class LogQueue {
 public:
  // Never destroyed, because its thread may be blocked in a write when the process exits.
  static LogQueue& Get() {
    static auto* const queue = new LogQueue;
    return *queue;
  }

  void Push(std::string line) {
    const std::lock_guard lock(mutex_);
    if (bytes_ >= kQueuedBytes) {
      ++dropped_;
    } else {
      Append(std::move(line));
    }
  }

  void Drain() {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, std::chrono::seconds(1), [&] { return lines_.empty(); });
  }

 private:
  LogQueue() {
    std::thread([this] { Run(); }).detach();
  }

  void Append(std::string line) {
    bytes_ += line.size();
    lines_.push_back(std::move(line));
    changed_.notify_all();
  }

  [[noreturn]] void Run() {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [&] { return !lines_.empty(); });
      const std::string& line = lines_.front();  // Appending to a deque moves nothing.
      lock.unlock();
      WriteAll(line);
      lock.lock();
      bytes_ -= line.size();
      lines_.pop_front();
      if (lines_.empty() && dropped_ > 0) {
        Append(MessageLine("warning", "dropped " + FormatCount(std::exchange(dropped_, 0), "line") +
                                          " of a log that was read too slowly"));
      }
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::string> lines_;  // The first is being written.
  size_t bytes_ = 0;
  int64_t dropped_ = 0;
};

}  // namespace

void QueueLogLine(std::string line) { LogQueue::Get().Push(std::move(line)); }

void DrainLogQueue() { LogQueue::Get().Drain(); }

}  // namespace gradcoord::cli
