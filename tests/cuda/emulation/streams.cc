// The emulated streams: who runs their work, and when.

#include <chrono>
#include <thread>
#include <utility>

#include "state.h"

namespace gradcoord::emulation {
namespace {

bool CanGoOn(const EmulatedStream& stream) {
  return !stream.queue.empty() && !stream.running && !stream.held;
}

void RunNext(EmulatedStream& stream) {
  stream.running = true;
  State().running_device = stream.device;
  stream.queue.front()();
  stream.queue.pop_front();
  ++stream.finished;
  stream.running = false;
  State().streams_changed.notify_all();
}

}  // namespace

// Never destroyed, because a thread's back end may free its memory very late.
Runtime& State() {
  static auto* const runtime = new Runtime;
  return *runtime;
}

EmulatedStream& Resolve(cudaStream_t stream) {
  if (stream != cudaStreamPerThread)
    return stream == nullptr ? State().streams[current_device] : *stream;
  thread_local std::array<EmulatedStream*, kDevices> own{};
  EmulatedStream*& found = own[current_device];
  if (found == nullptr) found = &State().streams.emplace_back(EmulatedStream{current_device});
  return *found;
}

cudaError_t Queue(cudaStream_t handle, std::function<void()> work) {
  EmulatedStream& stream = Resolve(handle);
  if (stream.device != current_device) return cudaErrorInvalidResourceHandle;
  if (stream.capturing) {
    stream.captured.push_back(std::move(work));
  } else {
    stream.queue.push_back(std::move(work));
    State().streams_changed.notify_all();
  }
  return cudaSuccess;
}

void RunTo(EmulatedStream& stream, size_t position) {
  while (stream.finished < position) {
    if (CanGoOn(stream) && !stream.has_thread) {
      RunNext(stream);
    } else {
      State().streams_changed.wait(State().mutex);
    }
  }
}

void WaitFor(EmulatedStream& stream, size_t position) {
  if (stream.finished >= position) return;
  ++State().counts.waits;
  State().allocations.Open();
  RunTo(stream, position);
  State().allocations.Close();
}

void Unlocked(const std::function<void()>& call) {
  State().mutex.unlock();
  call();
  State().mutex.lock();
}

void RunBehindHost(cudaStream_t stream) {
  const std::lock_guard lock(State().mutex);
  EmulatedStream& resolved = Resolve(stream);
  if (std::exchange(resolved.has_thread, true)) return;
  std::thread([&resolved] {
    std::unique_lock own(State().mutex);
    for (;;) {
      State().streams_changed.wait(own, [&] { return CanGoOn(resolved); });
      State().allocations.Open();
      while (CanGoOn(resolved)) RunNext(resolved);
      State().allocations.Close();
    }
  }).detach();
}

void SetHeld(cudaStream_t stream, bool held) {
  const std::lock_guard lock(State().mutex);
  Resolve(stream).held = held;
  State().streams_changed.notify_all();
}

bool IsIdle(cudaStream_t stream) {
  const std::lock_guard lock(State().mutex);
  return Resolve(stream).queue.empty();
}

Graph SetCapturing(cudaStream_t stream, bool capturing) {
  const std::lock_guard lock(State().mutex);
  Resolve(stream).capturing = capturing;
  return std::exchange(Resolve(stream).captured, {});
}

void Replay(const Graph& graph, cudaStream_t stream) {
  const std::lock_guard lock(State().mutex);
  std::deque<std::function<void()>>& queue = Resolve(stream).queue;
  queue.insert(queue.end(), graph.begin(), graph.end());
  State().streams_changed.notify_all();
}

}  // namespace gradcoord::emulation

// Far longer than asked, to leave the cores to the host.
void __nanosleep(unsigned /*nanoseconds*/) {
  gradcoord::emulation::Unlocked(
      [] { std::this_thread::sleep_for(std::chrono::microseconds(200)); });
}
