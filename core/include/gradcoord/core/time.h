#pragma once

#include <algorithm>
#include <chrono>

namespace gradcoord {

// A duration, or a reading of a monotonic clock with any origin.
using Time = std::chrono::microseconds;

// A monotonic clock that stands still while its process does, so that a process which was stopped
// does not wake to find all its peers overdue. Read it several times a second.
class RunningClock {
 public:
  Time Now() {
    const auto reading = std::chrono::steady_clock::now();
    elapsed_ += std::min<std::chrono::nanoseconds>(reading - last_, kLongestGap);
    last_ = reading;
    return std::chrono::duration_cast<Time>(elapsed_);
  }

 private:
  static constexpr std::chrono::milliseconds kLongestGap{250};

  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
  std::chrono::nanoseconds elapsed_{0};
};

}  // namespace gradcoord
