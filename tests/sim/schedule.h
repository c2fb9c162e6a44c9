#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <ostream>
#include <string>
#include <string_view>
#include <utility>

#include "gradcoord/core/time.h"

namespace gradcoord::sim {

// SplitMix64's finaliser. The standard distributions differ between libraries, and seeds must not.
inline uint64_t Mix(uint64_t z) {
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return z ^ z >> 31;
}

// How often each fault and outcome occurred. The keys are literals.
using Tally = std::map<std::string_view, int64_t>;

// One run's virtual time, its only source of chance, and what it has found.
class Schedule {
 public:
  Schedule(uint64_t seed, Tally& tally, std::ostream* trace)
      : state_(Mix(seed)), tally_(tally), trace_(trace) {}

  Time now() const { return now_; }
  void At(Time time, std::function<void()> event) { events_.emplace(time, std::move(event)); }
  void After(Time delay, std::function<void()> event) { At(now_ + delay, std::move(event)); }
  size_t pending() const { return events_.size(); }

  void RunNext() {
    const auto event = events_.extract(events_.begin());
    now_ = event.key();
    event.mapped()();
  }

  uint64_t Bits() { return Mix(state_ += 0x9e3779b97f4a7c15); }
  // Ranges include both ends.
  int Between(int low, int high) { return low + static_cast<int>(Bits() % (high - low + 1)); }
  Time Millis(int low, int high) { return Time(Between(1000 * low, 1000 * high)); }
  bool OneIn(int count) { return Between(1, count) == 1; }

  void Count(std::string_view what) { ++tally_[what]; }

  bool tracing() const { return trace_ != nullptr; }
  // `line` returns a string, and is called only when tracing.
  template <typename Line>
  void Trace(const Line& line) {
    if (trace_ != nullptr) *trace_ << now_.count() << " us  " << line() << '\n';
  }

  // Ends the run.
  void Violate(const std::string& what) {
    if (violation_.empty()) violation_ = what;
  }
  const std::string& violation() const { return violation_; }

 private:
  uint64_t state_;
  Tally& tally_;
  std::ostream* trace_;
  Time now_{};
  std::multimap<Time, std::function<void()>> events_;  // Those of one time keep their order.
  std::string violation_;
};

}  // namespace gradcoord::sim
