#pragma once

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string>

#include "queue/queued_round.h"

namespace gradcoord::worker {

// Runs a job's queued rounds in order, on a thread that lives while there are any. A stream may be
// waiting for that thread, and the host for the stream, so the thread must need nothing that the
// host could hold: it makes no CUDA call, and calls no hook of the user's but the job's notices.
//
// The job's Context shares it with that thread. Any thread may call it. In a forked child, where
// the thread is missing, nothing waits.
class Relay : public std::enable_shared_from_this<Relay> {
 public:
  using Hook = std::function<bool()>;  // As JobOptions::interrupted. It may be empty.

  void Push(std::shared_ptr<QueuedRound> round);

  // Waits until `round` is done, or without one until all are that are queued now. Meanwhile it
  // looks at their devices. On the relay's own thread it does nothing.
  void Await(const Hook& interrupted, std::shared_ptr<QueuedRound> round = nullptr);

  // Waits so long at most for the same, and then interrupts what is left, which soon ends it.
  void Stop(std::chrono::milliseconds patience, const std::string& reason,
            std::shared_ptr<QueuedRound> round = nullptr);

  // The round that this thread is running, if it is a relay's.
  static const QueuedRound* Running();

 private:
  using Clock = std::chrono::steady_clock;

  // Returns whether it is done, and not given up on.
  bool AwaitUntil(std::shared_ptr<QueuedRound> round, const Hook& gives_up);
  void InterruptAll(const std::string& reason);
  void Serve();
  void StopAtExit();

  const pid_t pid_ = getpid();
  std::atomic<size_t> waiting_ =
      0;              // The size of `rounds_`, so that a blocking round pays nothing.
  std::mutex mutex_;  // For the rest.
  std::condition_variable changed_;
  std::deque<std::shared_ptr<QueuedRound>> rounds_;  // The first is running.
  bool has_thread_ = false;
  bool stops_at_exit_ = false;
};

}  // namespace gradcoord::worker
