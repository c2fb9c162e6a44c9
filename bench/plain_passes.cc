#include "plain_passes.h"

#include <atomic>
#include <thread>
#include <vector>

#include "gradcoord/core/check.h"

namespace gradcoord::bench {
namespace {

constexpr size_t kLineBytes = 64;
constexpr size_t kPrefetchBytes = 8192;

// The compiler's own vectors, in the width that the calling function was compiled for.
template <typename T, size_t kBytes>
using Vector [[gnu::vector_size(kBytes), gnu::may_alias]] = T;

struct SumWords {
  template <size_t kBytes>
  [[gnu::always_inline]] uint32_t Run() const {
    Vector<uint32_t, kBytes> sums{};
    for (size_t line = 0; line < bytes.size(); line += kLineBytes) {
      __builtin_prefetch(&bytes[line] + kPrefetchBytes, 0, 2);
#pragma GCC unroll 4
      for (size_t i = 0; i < kLineBytes; i += kBytes) {
        sums += *reinterpret_cast<const Vector<uint32_t, kBytes>*>(&bytes[line + i]);
      }
    }
    uint32_t total = 0;
    for (size_t lane = 0; lane < kBytes / sizeof(uint32_t); ++lane) total += sums[lane];
    return total;
  }

  std::span<const std::byte> bytes;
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

#if defined(__x86_64__)
template <typename Loop>
[[gnu::target("avx512f")]] auto WithAvx512(Loop loop) {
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
  if (__builtin_cpu_supports("avx512f")) return WithAvx512(loop);
  if (__builtin_cpu_supports("avx2")) return WithAvx2(loop);
#endif
  return loop.template Run<16>();
}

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

uint32_t PlainRead(std::span<const std::byte> bytes, int threads) {
  std::atomic<uint32_t> total = 0;
  Split(bytes.size(), threads, [&](size_t offset, size_t length) {
    total += WithWidestVectors(SumWords{bytes.subspan(offset, length)});
  });
  return total;
}

void PlainScale(std::span<std::byte> bytes, float factor, int threads) {
  Split(bytes.size(), threads, [&](size_t offset, size_t length) {
    WithWidestVectors(MultiplyFloats{bytes.subspan(offset, length), factor});
  });
}

}  // namespace gradcoord::bench
