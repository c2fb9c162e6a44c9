#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>

namespace gradcoord::fuzz {

// A fuzzer's bytes, read as a series of choices. Past the end, every choice is the first.
class Input {
 public:
  explicit Input(std::span<const uint8_t> bytes) : bytes_(bytes) {}

  bool empty() const { return bytes_.empty(); }

  // `count` is from 1 to 256.
  int Below(int count) {
    if (bytes_.empty()) return 0;
    const int byte = bytes_[0];
    bytes_ = bytes_.subspan(1);
    return byte % count;
  }

  bool OneIn(int count) { return Below(count) == count - 1; }

  template <typename T>
  T Pick(std::initializer_list<T> choices) {
    return choices.begin()[Below(static_cast<int>(choices.size()))];
  }

  // Often one at which carries happen.
  uint64_t Word() {
    if (!OneIn(2)) return Pick<uint64_t>({0, 1, uint64_t{1} << 63, ~uint64_t{0}});
    uint64_t word = 0;
    for (int i = 0; i < 8; ++i) word = word << 8 | Below(256);
    return word;
  }

  std::string Bytes(int below) {
    const size_t wanted = Below(below);
    const std::span<const uint8_t> taken = bytes_.first(std::min(wanted, bytes_.size()));
    bytes_ = bytes_.subspan(taken.size());
    return {taken.begin(), taken.end()};
  }

 private:
  std::span<const uint8_t> bytes_;
};

}  // namespace gradcoord::fuzz
