#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "gradcoord/core/error.h"
#include "gradcoord/server/config.h"
#include "gradcoord/v1/status.pb.h"
#include "gradcoord/v1/stream.pb.h"

namespace gradcoord::server {

// Names one stream. The caller never reuses one.
using StreamId = uint64_t;

// Many streams may share one message.
using Message = std::shared_ptr<const v1::CoordinatorMessage>;

// What the coordinator asks its caller to do.
struct Output {
  // In order. After a Goodbye the caller closes the stream; events from it are ignored.
  struct Send {
    StreamId stream;
    Message message;
  };
  struct Notice {
    bool warning;
    std::string text;
    std::optional<Error> error;  // If the text tells of one.
  };

  std::vector<Send> sends;
  std::vector<Notice> notices;
};

// All of the coordinator's logic. It does no I/O and reads no clock: events and the time go in, and
// Output comes out, the same for the same events. It accepts any message. Not thread-safe.
class Coordinator {
 public:
  // How often OnTick should be called. Timers and deadlocks are noticed no sooner.
  static constexpr Time kTick = std::chrono::milliseconds(50);

  explicit Coordinator(const Config& config);
  ~Coordinator();

  void OnOpen(StreamId stream, Time now);
  void OnMessage(StreamId stream, const v1::WorkerMessage& message, Time now);
  void OnUnparsable(StreamId stream, Time now);
  void OnClose(StreamId stream, Time now);
  void OnTick(Time now);

  // What the events so far have asked for. The caller acts on it and clears it.
  Output& output();

  v1::StatusReply Status(const v1::StatusRequest& request, Time now) const;

  // What counts against Config::max_bytes.
  size_t bytes_held() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace gradcoord::server
