#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <vector>

namespace gradcoord::kernels::cpu {

// Tensors laid end to end and cut into equal chunks, which threads claim one at a time. A chunk
// holds many small tensors or part of a large one.
class WorkList {
 public:
  // Empties the list and keeps its memory.
  void Clear() { starts_.assign(1, 0); }

  void Add(size_t bytes) {
    // The extra grain stands for a tensor's fixed cost.
    starts_.push_back(starts_.back() + (bytes == 0 ? 0 : RoundUp(bytes) + kGrainBytes));
  }

  // Cuts the chunks, and returns how many threads should claim them.
  int Cut(int max_threads, size_t bytes_per_thread) {
    const size_t total = starts_.back();
    const size_t threads = std::clamp<size_t>(total / bytes_per_thread, 1, max_threads);
    chunk_bytes_ = RoundUp(
        threads == 1 ? total : std::min(total / (threads * kChunksPerThread) + 1, kMaxChunkBytes));
    next_.store(0, std::memory_order_relaxed);
    return static_cast<int>(threads);
  }

  // After Cut, whether a tensor is visited exactly once, as a whole. Any that fits a chunk is.
  bool IsWhole(size_t index) const {
    const size_t bytes = starts_[index + 1] - starts_[index];
    return bytes > 0 && bytes <= chunk_bytes_;
  }

  // Claims chunks until none is left, and calls visit(index, begin, end) with each tensor's bytes
  // in them. The bounds fall between elements, and may lie past the tensor's end. Thread-safe.
  template <typename Visit>
  void Drain(const Visit& visit) {
    while (true) {
      const size_t begin = next_.fetch_add(chunk_bytes_, std::memory_order_relaxed);
      if (begin >= starts_.back()) return;
      const size_t end = std::min(begin + chunk_bytes_, starts_.back());
      size_t i = std::upper_bound(starts_.begin(), starts_.end(), begin) - starts_.begin() - 1;
      for (; starts_[i] < end; ++i) {
        if (IsWhole(i)) {
          if (starts_[i] >= begin) visit(i, 0, chunk_bytes_);
        } else if (starts_[i] < starts_[i + 1]) {
          visit(i, std::max(begin, starts_[i]) - starts_[i], end - starts_[i]);
        }
      }
    }
  }

 private:
  static constexpr size_t kGrainBytes = 256;
  static constexpr size_t kChunksPerThread = 8;  // So that a late or slow thread costs little.
  static constexpr size_t kMaxChunkBytes = size_t{2} << 20;

  static size_t RoundUp(size_t bytes) {
    return (bytes + kGrainBytes - 1) / kGrainBytes * kGrainBytes;
  }

  std::vector<size_t> starts_{0};  // One for each tensor, then the total.
  size_t chunk_bytes_ = 0;
  std::atomic<size_t> next_ = 0;
};

}  // namespace gradcoord::kernels::cpu
