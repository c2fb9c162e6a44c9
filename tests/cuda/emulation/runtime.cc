// The emulated runtime: devices, events and copies.

#include <cuda_runtime.h>

#include <array>
#include <cstring>
#include <mutex>
#include <string_view>
#include <utility>
#include <vector>

#include "emulation.h"
#include "state.h"
#include "threads.h"

// A position in a stream.
struct EmulatedEvent {
  int device = 0;
  EmulatedStream* stream = nullptr;
  size_t position = 0;
};

// NOLINTNEXTLINE(performance-no-int-to-ptr): CUDA's own value.
EmulatedStream* const cudaStreamPerThread = reinterpret_cast<EmulatedStream*>(2);

namespace gradcoord::emulation {
namespace {

thread_local bool* current_context = nullptr;
thread_local cudaError_t last_error = cudaSuccess;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
thread_local bool in_host_function = false;

template <typename Body>
cudaError_t Call(const Body& body) {
  if (in_host_function) Fault("a host function called the runtime");
  const std::lock_guard lock(State().mutex);
  ++State().counts.calls;
  cudaError_t code = cudaSuccess;
  const bool fails = State().calls_to_failure == 0;
  if (State().calls_to_failure >= 0) --State().calls_to_failure;
  if (fails) {
    code = State().failure;
  } else if constexpr (std::is_void_v<decltype(body())>) {
    body();
  } else {
    code = body();
  }
  if (code != cudaSuccess) last_error = code;
  return code;
}

// These three are the driver's.
int GetContext(void** context) {
  return Call([&] { *context = current_context; });
}

int SetContext(void* context) {
  return Call([&] {
    current_context = static_cast<bool*>(context);
    current_device =
        context == nullptr ? 0 : static_cast<int>(current_context - State().has_context.data());
  });
}

int GetContextState(int device, unsigned* /*flags*/, int* active) {
  return Call([&] { *active = State().has_context.at(device) ? 1 : 0; });
}

// For a call that a capture forbids.
template <typename Body>
cudaError_t CallOutsideCapture(const Body& body) {
  return Call([&] {
    const bool is_refused = capture_mode != cudaStreamCaptureModeRelaxed &&
                            std::ranges::any_of(State().streams, &EmulatedStream::capturing);
    return is_refused ? cudaErrorStreamCaptureUnsupported : body();
  });
}

cudaError_t WaitForDevice() {
  // By index, since other threads may add streams meanwhile.
  for (size_t i = 0; i < State().streams.size(); ++i) {
    EmulatedStream& stream = State().streams[i];
    if (stream.device == current_device) WaitFor(stream, stream.end());
  }
  return cudaSuccess;
}

bool IsOn(int device, const void* data, size_t bytes) {
  const Allocations::Allocation found = State().allocations.Find(data, bytes);
  if (found.kind == MemoryKind::kPageable) return State().shares_host_memory;
  return found.kind == MemoryKind::kManaged ||
         (found.kind == MemoryKind::kDevice && found.device == device);
}

cudaError_t Allocate(MemoryKind kind, void** data, size_t bytes) {
  return CallOutsideCapture([&] {
    ++State().counts.allocations;
    *data = State().allocations.Allocate({kind, current_device, bytes});
    return *data == nullptr ? cudaErrorMemoryAllocation : cudaSuccess;
  });
}

cudaError_t Free(void* data) {
  return Call([&] {
    if (data == nullptr) return;
    WaitForDevice();
    State().allocations.Free(data);
  });
}

}  // namespace

Counts TakeCounts() {
  const std::lock_guard lock(State().mutex);
  return std::exchange(State().counts, {});
}

void FailAfter(int calls, cudaError_t code) {
  const std::lock_guard lock(State().mutex);
  State().calls_to_failure = calls;
  State().failure = code;
}

void ShareHostMemory() {
  const std::lock_guard lock(State().mutex);
  State().shares_host_memory = true;
}

void SetDrivesDisplay(bool drives) {
  const std::lock_guard lock(State().mutex);
  State().drives_display = drives;
}

void ForgetContexts() {
  const std::lock_guard lock(State().mutex);
  State().has_context = {};
}

cudaError_t QueueWork(std::function<void()> work, cudaStream_t stream) {
  return Call([&] { return Queue(stream, std::move(work)); });
}

bool IsDeviceMemory(int device, const void* data, size_t bytes) {
  const std::lock_guard lock(State().mutex);
  return IsOn(device, data, bytes);
}

void CheckGlobal(const void* data, size_t bytes) {
  if (reinterpret_cast<uintptr_t>(data) % bytes != 0) Fault("a misaligned address");
  if (!IsOn(State().running_device, data, bytes)) Fault("an address outside the device's memory");
}

cudaError_t QueueKernel(std::function<void()> thread, dim3 grid, dim3 block, cudaStream_t stream) {
  return Call([&] {
    if (grid.x == 0 || block.x == 0) return cudaErrorInvalidValue;
    ++State().counts.launches;
    // One thread needs no coroutine, and so can sleep while other streams run.
    if (grid.x == 1 && block.x == 1) return Queue(stream, std::move(thread));
    return Queue(stream, [=, body = std::move(thread)] { RunGrid(body, grid.x, block.x); });
  });
}

}  // namespace gradcoord::emulation

namespace emulation = gradcoord::emulation;
using emulation::Call;
using emulation::current_device;
using emulation::MemoryKind;
using emulation::State;

const char* cudaGetErrorString(cudaError_t code) {
  if (code == cudaErrorMemoryAllocation) return "out of memory";
  if (code == cudaErrorInvalidResourceHandle) return "invalid resource handle";
  return code == cudaSuccess ? "no error" : "an emulated failure";
}

cudaError_t cudaGetLastError() { return std::exchange(emulation::last_error, cudaSuccess); }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                             unsigned /*version*/, unsigned long long /*flags*/) {
  const auto offer = [&](std::string_view known, auto* address) {
    if (known == name) *function = reinterpret_cast<void*>(address);
  };
  *function = nullptr;
  offer("cuCtxGetCurrent", emulation::GetContext);
  offer("cuCtxSetCurrent", emulation::SetContext);
  offer("cuDevicePrimaryCtxGetState", emulation::GetContextState);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  return Call([&] { *count = emulation::kDevices; });
}

cudaError_t cudaGetDevice(int* device) {
  return Call([&] { *device = current_device; });
}

cudaError_t cudaSetDevice(int device) {
  return Call([&] {
    if (device < 0 || device >= emulation::kDevices) return cudaErrorInvalidDevice;
    current_device = device;
    emulation::current_context = &State().has_context[device];
    *emulation::current_context = true;
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  return Call(
      [&] { *value = attribute != cudaDevAttrKernelExecTimeout || State().drives_display; });
}

cudaError_t cudaDeviceSynchronize() {
  return emulation::CallOutsideCapture(emulation::WaitForDevice);
}

cudaError_t cudaMalloc(void** data, size_t bytes) {
  return emulation::Allocate(MemoryKind::kDevice, data, bytes);
}

cudaError_t cudaMallocManaged(void** data, size_t bytes) {
  return emulation::Allocate(MemoryKind::kManaged, data, bytes);
}

cudaError_t cudaMallocHost(void** data, size_t bytes) {
  return emulation::Allocate(MemoryKind::kPinned, data, bytes);
}

cudaError_t cudaFree(void* data) { return emulation::Free(data); }
cudaError_t cudaFreeHost(void* data) { return emulation::Free(data); }

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return Call([&] {
    const auto is_misplaced = [&](const void* data, bool on_device) {
      if (!on_device && State().shares_host_memory) return false;
      return emulation::IsOn(current_device, data, bytes) != on_device;
    };
    if (is_misplaced(to, kind != cudaMemcpyDeviceToHost) ||
        is_misplaced(from, kind != cudaMemcpyHostToDevice)) {
      return cudaErrorInvalidValue;
    }
    if (kind == cudaMemcpyHostToDevice) ++State().counts.uploads;
    if (kind == cudaMemcpyDeviceToHost) {
      ++State().counts.readbacks;
      State().counts.readback_bytes += bytes;
    }
    if (kind != cudaMemcpyHostToDevice ||
        State().allocations.Find(from, bytes).kind != MemoryKind::kPageable) {
      return emulation::Queue(stream, [=] { std::memcpy(to, from, bytes); });
    }
    // Only pageable memory has been read by the time that the call returns.
    const auto* begin = static_cast<const std::byte*>(from);
    return emulation::Queue(stream, [=, staged = std::vector(begin, begin + bytes)] {
      std::memcpy(to, staged.data(), bytes);
    });
  });
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream) {
  return Call([&] {
    if (!emulation::IsOn(current_device, data, bytes)) return cudaErrorInvalidValue;
    return emulation::Queue(stream, [=] { std::memset(data, value, bytes); });
  });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  return Call([&] { *stream = &State().streams.emplace_back(EmulatedStream{current_device}); });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return Call([&] {
    *status = emulation::Resolve(stream).capturing ? cudaStreamCaptureStatusActive
                                                   : cudaStreamCaptureStatusNone;
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return emulation::CallOutsideCapture([&] {
    EmulatedStream& resolved = emulation::Resolve(stream);
    emulation::WaitFor(resolved, resolved.end());
    return cudaSuccess;
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return Call([&] {
    return emulation::Queue(stream, [awaited = *event] {
      if (awaited.stream != nullptr) emulation::RunTo(*awaited.stream, awaited.position);
    });
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return Call([&] {
    ++State().counts.allocations;
    *event = new EmulatedEvent{current_device};
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return Call([&] { delete event; });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return Call([&] {
    EmulatedStream& resolved = emulation::Resolve(stream);
    if (resolved.device != event->device) return cudaErrorInvalidResourceHandle;
    event->stream = &resolved;
    event->position = resolved.end();
    return cudaSuccess;
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return emulation::CallOutsideCapture([&] {
    const bool is_done = event->stream == nullptr || event->stream->finished >= event->position;
    return is_done ? cudaSuccess : cudaErrorNotReady;
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return emulation::CallOutsideCapture([&] {
    if (event->stream != nullptr) emulation::WaitFor(*event->stream, event->position);
    return cudaSuccess;
  });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return Call([&] { std::swap(*mode, emulation::capture_mode); });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, void (*function)(void*), void* argument) {
  return Call([&] {
    return emulation::Queue(stream, [=] {
      emulation::Unlocked([=] {
        emulation::in_host_function = true;
        function(argument);
        emulation::in_host_function = false;
      });
    });
  });
}
