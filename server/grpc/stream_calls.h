#pragma once

#include <atomic>
#include <memory>
#include <unordered_map>

#include "calls.h"

namespace gradcoord::server {

// Serves Attach: carries the workers' streams to the host, and its sends back.
class StreamCalls {
 public:
  explicit StreamCalls(const Serving& serving);
  ~StreamCalls();

  void Start();
  void Tick();

  // Acts on the coordinator's output. Call it after any event that did not come from a stream.
  void Flush();

  // Ends every open stream with `goodbye`, which the coordinator knows nothing of.
  void DismissAll(const Message& goodbye);

  int workers() const { return workers_; }  // Thread-safe.

 private:
  struct Stream;

  void Accept();
  void OnAccepted(Stream& stream, bool ok);
  void OnRead(Stream& stream, bool ok);
  void OnMessage(Stream& stream, const v1::WorkerMessage& message);
  void OnWritten(Stream& stream, bool ok);
  void RenewPasses();
  void Refuse(Stream& stream, const absl::Status& reason);
  void Settle(Stream& stream);
  void Queue(Stream& stream, const grpc::ByteBuffer& bytes, bool last);
  static void Write(Stream& stream);

  Serving serving_;
  std::unordered_map<StreamId, std::unique_ptr<Stream>> streams_;
  StreamId last_stream_ = 0;
  uint64_t generation_;  // Of the gate, when passes were last renewed.
  std::atomic<int> workers_ = 0;
};

}  // namespace gradcoord::server
