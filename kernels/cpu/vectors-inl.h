// Loads and stores at any byte alignment. Highway includes this once for each instruction set.

#if defined(GRADCOORD_KERNELS_CPU_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef GRADCOORD_KERNELS_CPU_VECTORS_INL_H
#undef GRADCOORD_KERNELS_CPU_VECTORS_INL_H
#else
#define GRADCOORD_KERNELS_CPU_VECTORS_INL_H
#endif

#include <hwy/highway.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "src/formats.h"

#if HWY_TARGET != HWY_SCALAR && HWY_TARGET != HWY_EMU128
HWY_BEFORE_NAMESPACE();
namespace gradcoord::kernels::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Doubles = hn::ScalableTag<double>;
using DoubleVec = hn::Vec<Doubles>;
inline constexpr size_t kLanes = hn::MaxLanes(Doubles());

using Floats = hn::ScalableTag<float>;
using Words = hn::ScalableTag<uint32_t>;

// Where the hardware has no float16 conversions, Highway's own truncate and miss infinities.
inline constexpr bool kConvertsFloat16 = HWY_TARGET != HWY_SSE4;

inline constexpr size_t kLineBytes = 64;
// Into the second-level cache, which can wait for many more lines at once than the first.
inline constexpr size_t kPrefetchBytes = 8192;
inline constexpr int kPrefetchLocality = 2;

// Asks for the kBytes that lie well past `address`. Past the end this is harmless, and often
// fetches the next tensor.
template <size_t kBytes>
HWY_INLINE void PrefetchAhead(const std::byte* address) {
#pragma GCC unroll 4
  for (size_t offset = 0; offset < kBytes; offset += kLineBytes) {
    __builtin_prefetch(address + kPrefetchBytes + offset, 0, kPrefetchLocality);
  }
}

// Asks for one line of each page that lies far past these bytes. Translating a new page's address
// takes long, above all in a virtual machine, and would hold up the lines behind it.
HWY_INLINE void PrefetchPages(const std::byte* address, size_t bytes) {
  constexpr size_t kPageBytes = 4096;
  for (size_t offset = 0; offset < bytes; offset += kPageBytes) {
    __builtin_prefetch(address + 12 * kPageBytes + offset, 0, kPrefetchLocality);
  }
}

template <typename D>
HWY_INLINE hn::Vec<D> LoadAt(D d, const std::byte* address) {
  const hn::Repartition<uint8_t, D> bytes;
  return hn::BitCast(d, hn::LoadU(bytes, reinterpret_cast<const uint8_t*>(address)));
}

template <typename V>
HWY_INLINE void StoreAt(V vector, std::byte* address) {
  const hn::Repartition<uint8_t, hn::DFromV<V>> bytes;
  hn::StoreU(hn::BitCast(bytes, vector), bytes, reinterpret_cast<uint8_t*>(address));
}

// Elements from `index` on, in lanes of float or double that are at least as wide as they. Without
// F16C only finite float16 values come out right.
template <typename F, typename D>
HWY_INLINE hn::Vec<D> LoadReals(D d, const std::byte* data, size_t index) {
  const std::byte* address = data + index * sizeof(typename F::Bits);
  if constexpr (sizeof(hn::TFromD<D>) == sizeof(typename F::Bits)) {
    return LoadAt(d, address);
  } else if constexpr (std::is_same_v<D, Doubles>) {
    return hn::PromoteTo(d, LoadReals<F>(hn::Rebind<float, D>(), data, index));
  } else if constexpr (std::is_same_v<F, Float16>) {
    return hn::PromoteTo(d, LoadAt(hn::Rebind<hwy::float16_t, D>(), address));
  } else if constexpr (hn::MaxLanes(D()) == 4) {
    // One shuffle both widens and shifts.
    const hn::Repartition<uint16_t, D> all;
    const hn::Half<decltype(all)> half;
    const auto halves = hn::ZeroExtendVector(all, LoadAt(half, address));
    return hn::BitCast(d, hn::InterleaveLower(all, hn::Zero(all), halves));
  } else {
    const auto halves = LoadAt(hn::Rebind<uint16_t, D>(), address);
    return hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(hn::RebindToUnsigned<D>(), halves)));
  }
}

// The reverse, from lanes that are at most twice as wide. F is not BFloat16.
template <typename F, typename V>
HWY_INLINE void StoreReals(V values, std::byte* data, size_t index) {
  std::byte* address = data + index * sizeof(typename F::Bits);
  if constexpr (sizeof(hn::TFromV<V>) == sizeof(typename F::Bits)) {
    StoreAt(values, address);
  } else {
    using Narrow = std::conditional_t<std::is_same_v<F, Float16>, hwy::float16_t, float>;
    StoreAt(hn::DemoteTo(hn::Rebind<Narrow, hn::DFromV<V>>(), values), address);
  }
}

}  // namespace gradcoord::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
#endif

#endif
