#include "plain_passes.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <chrono>
#include <cstring>
#include <numeric>
#include <thread>
#include <vector>

#include "gradcoord/core/check.h"

namespace gradcoord::bench {
namespace {

constexpr size_t kLineBytes = 64;
constexpr size_t kPageBytes = 4096;
constexpr size_t kPrefetchBytes = 8192;

// The compiler's own vectors, in the width that the calling function was compiled for.
template <typename T, size_t kBytes>
using Vector [[gnu::vector_size(kBytes), gnu::may_alias]] = T;

// Reads kStreams equal parts side by side. In each it prefetches kAhead bytes ahead, and a line a
// page much further, so that the page's address is translated early.
template <size_t kStreams, size_t kAhead, int kLocality>
struct SumWords {
  template <size_t kBytes>
  [[gnu::always_inline]] uint32_t Run() const {
    using Words = Vector<uint32_t, kBytes>;
    Words sums{};
    const size_t part = run.bytes / kLineBytes / kStreams * kLineBytes;
    for (size_t offset = 0; offset < part; offset += kLineBytes) {
#pragma GCC unroll 8
      for (size_t stream = 0; stream < kStreams; ++stream) {
        const std::byte* line = run.data + stream * part + offset;
        if (kAhead > 0 && offset % kPageBytes == 0)
          __builtin_prefetch(line + 12 * kPageBytes, 0, 2);
        if (kAhead > 0) __builtin_prefetch(line + kAhead, 0, kLocality);
#pragma GCC unroll 4
        for (size_t i = 0; i < kLineBytes; i += kBytes) {
          sums += *reinterpret_cast<const Words*>(line + i);
        }
      }
    }
    for (size_t offset = kStreams * part; offset < run.bytes; offset += kBytes) {
      sums += *reinterpret_cast<const Words*>(run.data + offset);
    }
    uint32_t total = 0;
    for (size_t lane = 0; lane < kBytes / sizeof(uint32_t); ++lane) total += sums[lane];
    return total;
  }

  PlainRun run;
};

struct MultiplyFloats {
  template <size_t kBytes>
  [[gnu::always_inline]] void Run() const {
    const auto [bytes, multiplier] = *this;  // Copies, which the stores cannot alias.
    for (size_t line = 0; line < bytes.size(); line += kLineBytes) {
      __builtin_prefetch(&bytes[line] + kPrefetchBytes, 0, 2);
#pragma GCC unroll 4
      for (size_t i = 0; i < kLineBytes; i += kBytes) {
        *reinterpret_cast<Vector<float, kBytes>*>(&bytes[line + i]) *= multiplier;
      }
    }
  }

  std::span<std::byte> values;
  float factor;
};

struct AddFloats {
  template <size_t kBytes>
  [[gnu::always_inline]] void Run() const {
    const auto [from, to] = *this;
    for (size_t line = 0; line < to.size(); line += kLineBytes) {
      __builtin_prefetch(&from[line] + kPrefetchBytes, 0, 2);
      __builtin_prefetch(&to[line] + kPrefetchBytes, 0, 2);
#pragma GCC unroll 4
      for (size_t i = 0; i < kLineBytes; i += kBytes) {
        *reinterpret_cast<Vector<float, kBytes>*>(&to[line + i]) +=
            *reinterpret_cast<const Vector<float, kBytes>*>(&from[line + i]);
      }
    }
  }

  std::span<const std::byte> source;
  std::span<std::byte> target;
};

template <typename T>
struct SumMasked {
  template <size_t kBytes>
  [[gnu::always_inline]] double Run() const {
    // A fixed inner loop over independent sums, which the compiler turns into vectors.
    constexpr size_t kSums = kBytes;
    double sums[kSums] = {};
    for (size_t first = 0; first < valid.size(); first += kSums) {
      for (size_t line = 0; line < kSums * sizeof(T); line += kLineBytes) {
        __builtin_prefetch(&values[first * sizeof(T) + line] + kPrefetchBytes, 0, 2);
      }
      for (size_t i = 0; i < kSums; ++i) {
        T value = 0;
        std::memcpy(&value, &values[(first + i) * sizeof(T)], sizeof(T));
        const uint64_t keep = valid[first + i] != 0 ? ~uint64_t{0} : 0;
        sums[i] += std::bit_cast<double>(std::bit_cast<uint64_t>(double{value}) & keep);
      }
    }
    return std::accumulate(sums, sums + kSums, 0.0);
  }

  std::span<const std::byte> values;
  std::span<const uint8_t> valid;
};

#if defined(__x86_64__)
template <typename Loop>
[[gnu::target("avx512f,avx512bw,avx512vl")]] auto WithAvx512(Loop loop) {
  return loop.template Run<64>();
}

template <typename Loop>
[[gnu::target("avx2")]] auto WithAvx2(Loop loop) {
  return loop.template Run<32>();
}
#endif

template <typename Loop>
auto WithWidestVectors(Loop loop) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw")) return WithAvx512(loop);
  if (__builtin_cpu_supports("avx2")) return WithAvx2(loop);
#endif
  return loop.template Run<16>();
}

template <size_t kStreams, size_t kAhead = 0, int kLocality = 0>
uint32_t Read(PlainRun run) {
  return WithWidestVectors(SumWords<kStreams, kAhead, kLocality>{run});
}

constexpr std::array kReadStyles = {Read<1>,          Read<1, 8192, 2>, Read<1, 8192, 3>,
                                    Read<1, 4096, 3>, Read<2, 2048, 3>, Read<4>,
                                    Read<4, 1024, 3>, Read<8>};

// Calls work(offset, length) for one equal part on each thread.
template <typename Work>
void Split(size_t bytes, int threads, const Work& work) {
  GRADCOORD_CHECK(bytes % kLineBytes == 0);
  const auto boundary = [&](int part) { return bytes / kLineBytes * part / threads * kLineBytes; };
  std::vector<std::jthread> others;
  for (int part = 1; part < threads; ++part) {
    others.emplace_back(work, boundary(part), boundary(part + 1) - boundary(part));
  }
  work(0, boundary(1));
}

}  // namespace

int FastestReadStyle(const PlainRun* runs, size_t count, int threads) {
  constexpr int kTrials = 5;
  using Clock = std::chrono::steady_clock;
  std::array<std::array<Clock::duration, kTrials>, kReadStyles.size()> times{};
  for (int trial = 0; trial < kTrials; ++trial) {
    for (size_t style = 0; style < kReadStyles.size(); ++style) {
      const auto start = Clock::now();
      PlainRead(runs, count, threads, static_cast<int>(style));
      times[style][trial] = Clock::now() - start;
    }
  }
  for (auto& trials : times) std::ranges::sort(trials);
  const auto median = [](const auto& trials) { return trials[kTrials / 2]; };
  return static_cast<int>(std::ranges::min_element(times, {}, median) - times.begin());
}

uint32_t PlainRead(const PlainRun* runs, size_t count, int threads, int style) {
  // Claimed one at a time, so that no thread waits long for another.
  constexpr size_t kChunkBytes = size_t{2} << 20;
  std::vector<PlainRun> chunks;
  for (const PlainRun& run : std::span(runs, count)) {
    for (size_t offset = 0; offset < run.bytes; offset += kChunkBytes) {
      chunks.push_back({run.data + offset, std::min(kChunkBytes, run.bytes - offset)});
    }
  }
  std::atomic<size_t> next = 0;
  std::atomic<uint32_t> total = 0;
  const auto work = [&] {
    for (size_t i = next++; i < chunks.size(); i = next++) total += kReadStyles[style](chunks[i]);
  };
  {
    std::vector<std::jthread> others;
    for (int i = 1; i < threads; ++i) others.emplace_back(work);
    work();
  }
  return total;
}

void PlainScale(std::span<std::byte> bytes, float factor, int threads) {
  Split(bytes.size(), threads, [&](size_t offset, size_t length) {
    WithWidestVectors(MultiplyFloats{bytes.subspan(offset, length), factor});
  });
}

void PlainAdd(std::span<const std::byte> source, std::span<std::byte> target, int threads) {
  GRADCOORD_CHECK(source.size() == target.size());
  Split(target.size(), threads, [&](size_t offset, size_t length) {
    WithWidestVectors(AddFloats{source.subspan(offset, length), target.subspan(offset, length)});
  });
}

double PlainMaskedSum(std::span<const std::byte> values, std::span<const uint8_t> valid) {
  GRADCOORD_CHECK(valid.size() % kLineBytes == 0);
  if (values.size() == valid.size() * sizeof(float)) {
    return WithWidestVectors(SumMasked<float>{values, valid});
  }
  GRADCOORD_CHECK(values.size() == valid.size() * sizeof(double));
  return WithWidestVectors(SumMasked<double>{values, valid});
}

}  // namespace gradcoord::bench
