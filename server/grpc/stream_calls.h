#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <unordered_map>
#include <utility>

#include "calls.h"
#include "server_mutex.h"

namespace gradcoord::server {

// Serves Attach: carries the workers' streams to the host, and its sends back. The server owns it.
// Unless it says otherwise, every method needs the server's lock.
class StreamCalls {
 public:
  StreamCalls(const Serving& serving, Time silence_timeout);
  ~StreamCalls();

  void Tick();

  // Acts on the coordinator's output. Call it after any event that did not come from a stream.
  void Flush();

  // Ends every open stream with `goodbye`, which the coordinator knows nothing of.
  void DismissAll(const Message& goodbye);

  // Starts the reads and writes that events have made due, with the lock released for each. Several
  // threads may be in it, and then share a reply to many ranks. Call it after every event.
  void StartDue(ServerLock& lock);

  // Large messages wait for this call, so that a burst of them holds up no other job's rounds.
  bool has_postponed() const { return !postponed_.empty(); }
  Time postponed_since() const;  // Of the oldest.
  void HandlePostponed();

  int workers() const { return workers_; }  // Thread-safe.

 private:
  struct Stream;

  void Accept();
  void OnAccepted(Stream& stream, bool ok);
  void OnRead(Stream& stream, bool ok);
  void HandleRead(Stream& stream, bool ok);
  void Deliver(Stream& stream);
  void OnWritten(Stream& stream, bool ok);
  void RenewPasses();
  void Refuse(Stream& stream, const absl::Status& reason);
  void Settle(Stream& stream);
  void Queue(Stream& stream, const grpc::Slice& bytes, bool last);
  void MarkDue(Stream& stream);
  static bool StartNext(Stream& stream, ServerLock& lock);

  Serving serving_;
  const Time longest_rest_;
  std::unordered_map<StreamId, std::unique_ptr<Stream>> streams_;
  std::deque<Stream*> due_;
  std::deque<std::pair<Time, StreamId>> rests_;  // When each ends, unless a reply has ended it.
  std::deque<Stream*> postponed_;
  size_t postponed_bytes_ = 0;
  Time next_sweep_{};  // For streams that linger.
  StreamId last_stream_ = 0;
  uint64_t generation_;  // Of the gate, when passes were last renewed.
  std::atomic<int> workers_ = 0;
};

}  // namespace gradcoord::server
