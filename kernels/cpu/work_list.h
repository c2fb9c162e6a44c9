#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <vector>

namespace gradcoord::kernels::cpu {

// Tensors cut into pieces, which threads claim one at a time. A piece holds many small tensors or
// part of a large one.
//
// Each thread has a lane of its own, with the same part of every large tensor, as under PyTorch. So
// a pass finds its bytes where the last one left them. Writing what another core has read takes
// over twice as long, if the two share no cache.
class WorkList {
 public:
  // Less than `bytes_per_thread` is not worth another thread, in the list or in one tensor.
  WorkList(int max_threads, size_t bytes_per_thread)
      : bytes_per_thread_(bytes_per_thread), lanes_(max_threads) {}

  // Empties the list and keeps its memory.
  void Clear() {
    sizes_.clear();
    total_ = 0;
  }

  void Add(size_t bytes) { total_ += CostOf(sizes_.emplace_back(bytes)); }

  // Cuts the pieces, and returns how many lanes have them.
  int Cut() {
    used_ = ThreadsFor(total_);
    const size_t share = std::min(total_ / (used_ * kPiecesPerThread), kMaxPieceBytes);
    piece_bytes_ = RoundUp(std::max(share, bytes_per_thread_));
    for (size_t lane = 0; lane < used_; ++lane) {
      lanes_[lane].pieces.clear();
      lanes_[lane].next.store(0, std::memory_order_relaxed);
    }
    for (size_t i = 0, runs = 0; i < sizes_.size();) {
      if (!Fits(sizes_[i])) {
        Split(i++);
        continue;
      }
      const size_t first = i;
      for (size_t cost = 0; i < sizes_.size() && cost < piece_bytes_ && Fits(sizes_[i]); ++i) {
        cost += CostOf(sizes_[i]);
      }
      lanes_[runs++ % used_].pieces.push_back({first, i, 0, total_});
    }
    return static_cast<int>(used_);
  }

  // After Cut, whether a tensor is visited exactly once, as a whole.
  bool IsWhole(size_t index) const { return sizes_[index] > 0 && Fits(sizes_[index]); }

  // Claims the pieces of one lane, and then what is left in the others. It calls visit(index,
  // begin, end) with each tensor's bytes in them. The bounds fall between elements, and may lie
  // past the tensor's end. Thread-safe.
  template <typename Visit>
  void Drain(size_t own_lane, const Visit& visit) {
    for (size_t turn = 0; turn < used_; ++turn) {
      Lane& lane = lanes_[(own_lane + turn) % used_];
      while (const Piece* piece = lane.Claim()) {
        for (size_t i = piece->first_tensor; i < piece->end_tensor; ++i) {
          if (sizes_[i] > 0) visit(i, piece->begin, piece->end);
        }
      }
    }
  }

 private:
  static constexpr size_t kGrainBytes = 256;
  static constexpr size_t kPiecesPerThread = 32;  // So that a late or slow thread costs little.
  static constexpr size_t kMaxPieceBytes = size_t{2} << 20;

  struct Piece {
    size_t first_tensor, end_tensor;
    size_t begin, end;  // In each of them.
  };

  struct alignas(64) Lane {
    // A lane that is done is only read, since every thread comes to look at it.
    const Piece* Claim() {
      if (next.load(std::memory_order_relaxed) >= pieces.size()) return nullptr;
      const size_t index = next.fetch_add(1, std::memory_order_relaxed);
      return index < pieces.size() ? &pieces[index] : nullptr;
    }

    std::vector<Piece> pieces;
    std::atomic<size_t> next = 0;
  };

  static size_t RoundUp(size_t bytes) {
    return (bytes + kGrainBytes - 1) / kGrainBytes * kGrainBytes;
  }

  // The extra grain stands for a tensor's fixed cost.
  static size_t CostOf(size_t bytes) { return bytes == 0 ? 0 : RoundUp(bytes) + kGrainBytes; }

  size_t ThreadsFor(size_t bytes) const {
    return std::clamp<size_t>(bytes / bytes_per_thread_, 1, lanes_.size());
  }

  bool Fits(size_t bytes) const { return used_ == 1 || bytes / 2 < bytes_per_thread_; }

  void Split(size_t index) {
    const size_t bytes = sizes_[index];
    const size_t parts = ThreadsFor(bytes);
    const size_t part_bytes = RoundUp((bytes + parts - 1) / parts);
    for (size_t begin = 0, end = 0; begin < bytes; begin = end) {
      const size_t lane = begin / part_bytes;
      end = std::min(begin + piece_bytes_, (lane + 1) * part_bytes);
      lanes_[lane].pieces.push_back({index, index + 1, begin, end});
    }
  }

  const size_t bytes_per_thread_;
  std::vector<Lane> lanes_;
  std::vector<size_t> sizes_;  // Of each tensor, in bytes.
  size_t total_ = 0;           // Of their costs.
  size_t used_ = 0;            // Lanes.
  size_t piece_bytes_ = 0;
};

}  // namespace gradcoord::kernels::cpu
