#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

// What the machine can do with the same bytes and threads when nothing has to be exact. The bytes
// are whole, aligned cache lines.
namespace gradcoord::bench {

// Returns the bytes' sum as 32-bit words, so that every one must be read.
uint32_t PlainRead(std::span<const std::byte> bytes, int threads);

// Multiplies the bytes in place as float32 values.
void PlainScale(std::span<std::byte> bytes, float factor, int threads);

}  // namespace gradcoord::bench
