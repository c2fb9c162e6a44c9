#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

// What the machine can do with the same bytes and threads when nothing has to be exact. The bytes
// are whole, aligned cache lines.
namespace gradcoord::bench {

struct PlainRun {
  const std::byte* data;
  size_t bytes;
};

// These two have C's names, so that the Python benchmarks can load them too.
extern "C" {
// Machines differ in how many streams and what prefetching suit them. This times each style of
// reading on these runs, and returns the best.
int FastestReadStyle(const PlainRun* runs, size_t count, int threads);

// Returns the bytes' sum as 32-bit words, so that every one must be read.
uint32_t PlainRead(const PlainRun* runs, size_t count, int threads, int style);
}

// Multiplies the bytes in place as float32 values.
void PlainScale(std::span<std::byte> bytes, float factor, int threads);

// Adds `source` to `target`, both as float32 values.
void PlainAdd(std::span<const std::byte> source, std::span<std::byte> target, int threads);

// The rounded float64 sum of the values whose flag is set, on one thread. The values are float32 or
// float64, and as many as the flags.
double PlainMaskedSum(std::span<const std::byte> values, std::span<const uint8_t> valid);

}  // namespace gradcoord::bench
