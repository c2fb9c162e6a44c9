#pragma once

// Stands in for the CUDA header of this name, so that a C++ compiler builds the real kernels and
// their host side. It has only what they use. emulation.h says what is checked.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <type_traits>

// NOLINTBEGIN(readability-identifier-naming): these names are CUDA's.
#define CUDART_VERSION 13000
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
// Blocks run one at a time, and each finds what the last one left.
#define __shared__ static

struct dim3 {
  explicit dim3(unsigned count = 1) : x(count) {}
  unsigned x;
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

enum cudaError_t {
  cudaSuccess,
  cudaErrorInvalidValue,
  cudaErrorMemoryAllocation,
  cudaErrorInsufficientDriver,
  cudaErrorNoDevice,
  cudaErrorInvalidDevice,
  cudaErrorInvalidResourceHandle,
  cudaErrorLaunchFailure,
  cudaErrorNotReady,
  cudaErrorStreamCaptureUnsupported,
};
enum cudaMemcpyKind { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount, cudaDevAttrKernelExecTimeout };
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
enum cudaStreamCaptureMode { cudaStreamCaptureModeGlobal, cudaStreamCaptureModeRelaxed };
inline constexpr unsigned cudaEnableDefault = 0;
inline constexpr unsigned cudaEventDisableTiming = 2;
inline constexpr unsigned cudaStreamNonBlocking = 1;
using cudaStream_t = struct EmulatedStream*;
using cudaEvent_t = struct EmulatedEvent*;
extern EmulatedStream* const cudaStreamPerThread;

namespace gradcoord::emulation {

using Combine = uint32_t(uint32_t, uint32_t);

// Waits for the other lanes of the warp, and returns their values combined.
uint32_t ReduceWarp(unsigned lanes, uint32_t value, Combine* combine);
// Waits for the other lanes of the warp, and returns the value of the lane `source`.
uint64_t ShuffleWarp(unsigned lanes, uint64_t value, unsigned source);
// Stops the program unless a kernel may touch these bytes with one instruction.
void CheckGlobal(const void* data, size_t bytes);
cudaError_t QueueKernel(std::function<void()> thread, dim3 grid, dim3 block, cudaStream_t stream);

template <typename Value, typename Update>
Value Atomic(Value* word, const Update& update) {
  CheckGlobal(word, sizeof *word);
  const Value old = *word;
  *word = update(old);
  return old;
}

}  // namespace gradcoord::emulation

extern dim3 threadIdx;
extern dim3 blockIdx;
extern dim3 gridDim;

void __syncthreads();
void __nanosleep(unsigned nanoseconds);  // Only in a kernel of one thread.

inline unsigned __reduce_max_sync(unsigned lanes, unsigned value) {
  return gradcoord::emulation::ReduceWarp(lanes, value,
                                          [](uint32_t a, uint32_t b) { return std::max(a, b); });
}
inline unsigned __reduce_or_sync(unsigned lanes, unsigned value) {
  return gradcoord::emulation::ReduceWarp(lanes, value,
                                          [](uint32_t a, uint32_t b) { return a | b; });
}
inline int __reduce_add_sync(unsigned lanes, int value) {
  return static_cast<int>(
      gradcoord::emulation::ReduceWarp(lanes, value, [](uint32_t a, uint32_t b) { return a + b; }));
}

template <typename Value>
Value __shfl_xor_sync(unsigned lanes, Value value, int lane_mask) {
  static_assert(std::is_arithmetic_v<Value> && sizeof value <= sizeof(uint64_t));
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = gradcoord::emulation::ShuffleWarp(lanes, bits, (threadIdx.x % 32) ^ lane_mask);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline unsigned long long atomicAdd(unsigned long long* word, unsigned long long value) {
  return gradcoord::emulation::Atomic(word, [=](auto old) { return old + value; });
}
inline double atomicAdd(double* word, double value) {
  return gradcoord::emulation::Atomic(word, [=](auto old) { return old + value; });
}
inline unsigned long long atomicMax(unsigned long long* word, unsigned long long value) {
  return gradcoord::emulation::Atomic(word, [=](auto old) { return std::max(old, value); });
}
inline unsigned long long atomicOr(unsigned long long* word, unsigned long long value) {
  return gradcoord::emulation::Atomic(word, [=](auto old) { return old | value; });
}

inline uint4 __ldca(const uint4* vector) {
  gradcoord::emulation::CheckGlobal(vector, sizeof *vector);
  return *vector;
}
inline void __stwb(uint4* vector, uint4 value) {
  gradcoord::emulation::CheckGlobal(vector, sizeof *vector);
  *vector = value;
}

inline double __fma_rn(double a, double b, double c) { return std::fma(a, b, c); }

const char* cudaGetErrorString(cudaError_t code);
cudaError_t cudaGetLastError();
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             unsigned long long flags);
cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaDeviceSynchronize();

cudaError_t cudaMalloc(void** data, size_t bytes);
cudaError_t cudaMallocManaged(void** data, size_t bytes);
cudaError_t cudaMallocHost(void** data, size_t bytes);
cudaError_t cudaFree(void* data);
cudaError_t cudaFreeHost(void* data);
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream);
cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream);

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags);
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status);
cudaError_t cudaStreamSynchronize(cudaStream_t stream);
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags);
cudaError_t cudaEventDestroy(cudaEvent_t event);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t cudaEventQuery(cudaEvent_t event);
cudaError_t cudaEventSynchronize(cudaEvent_t event);
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode);
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, void (*function)(void*), void* argument);

// As in CUDA 12.0, the caller must name the kernel's type.
template <typename Function>
cudaError_t cudaLaunchKernel(std::type_identity_t<Function>* kernel, dim3 grid, dim3 block,
                             void** arguments, size_t /*shared_bytes*/, cudaStream_t stream) {
  const auto argument = [&]<typename Argument>(void (*)(Argument)) {
    return *static_cast<Argument*>(arguments[0]);
  }(kernel);
  return gradcoord::emulation::QueueKernel([=] { kernel(argument); }, grid, block, stream);
}

// NOLINTEND(readability-identifier-naming)
