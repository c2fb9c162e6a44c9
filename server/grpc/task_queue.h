#pragma once

#include <grpcpp/alarm.h>
#include <grpcpp/completion_queue.h>

#include <functional>
#include <mutex>
#include <utility>
#include <vector>

#include "calls.h"

namespace gradcoord::server {

// Lets any thread run a task as an event of a completion queue, in order. The server owns it. The
// tasks run under the server's lock.
class TaskQueue {
 public:
  explicit TaskQueue(grpc::CompletionQueue& queue) : queue_(queue) {}

  void Post(std::function<void()> task) {
    const std::lock_guard lock(mutex_);
    if (closed_) return;
    tasks_.push_back(std::move(task));
    if (tasks_.size() == 1) alarm_.Set(&queue_, gpr_inf_past(GPR_CLOCK_MONOTONIC), &on_alarm_);
  }

  // Before the queue is shut down. Later tasks are dropped.
  void Close() {
    const std::lock_guard lock(mutex_);
    closed_ = true;
  }

 private:
  void RunTasks() {
    std::unique_lock lock(mutex_);
    const auto tasks = std::exchange(tasks_, {});
    lock.unlock();
    for (const auto& task : tasks) task();
  }

  grpc::CompletionQueue& queue_;
  std::mutex mutex_;
  std::vector<std::function<void()>> tasks_;  // The alarm is set while there are any.
  bool closed_ = false;
  grpc::Alarm alarm_;
  Tag on_alarm_ = [this](bool /*ok*/) { RunTasks(); };
};

}  // namespace gradcoord::server
