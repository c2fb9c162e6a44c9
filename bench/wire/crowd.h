#pragma once

#include <functional>
#include <memory>
#include <string>

#include "work.h"

namespace gradcoord::bench {

// Streams of the Attach call, each on its own connection, that carry bytes. All run on the caller's
// thread. A stream that breaks ends the process.
class Crowd {
 public:
  using OnMessage = std::function<void(int stream, const std::string& bytes)>;

  // `address` is an IPv4 HOST:PORT.
  Crowd(const std::string& address, int streams);
  ~Crowd();

  // A stream's first message opens it.
  void Send(int index, const std::string& bytes);

  // Handles one event, or returns false if the deadline comes first.
  bool Poll(const OnMessage& on_message, Clock::time_point deadline = Clock::time_point::max());

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace gradcoord::bench
