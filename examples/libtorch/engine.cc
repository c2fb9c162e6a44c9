#include "engine.h"

#include <ATen/DeviceAccelerator.h>
#include <c10/core/DeviceGuard.h>
#include <torch/cuda.h>

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <future>
#include <memory>
#include <thread>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>
#include <utility>
#include <vector>

#ifdef USE_C10D_NCCL
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using Nccl = c10d::ProcessGroupNCCL;
#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using Nccl = c10d::nccl2::ProcessGroupNCCL;
#endif
#endif

namespace {

using Backend = c10::intrusive_ptr<c10d::Backend>;

// Longer than the coordinator's --stall-timeout, whose error names the rank at fault. It also ends
// the threads that Await has abandoned.
constexpr std::chrono::minutes kEngineTimeout{15};

Backend MakeBackend(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                    [[maybe_unused]] at::Device device, const std::string& address) {
#ifdef USE_C10D_NCCL
  if (device.is_cuda()) {
    const auto options = Nccl::Options::create();
    options->timeout = kEngineTimeout;
    Backend nccl = c10::make_intrusive<Nccl>(store, rank, size, options);
    nccl->setBoundDeviceId(device);
    return nccl;
  }
#endif
  const auto options = c10d::ProcessGroupGloo::Options::create(kEngineTimeout);
  options->devices = {c10d::ProcessGroupGloo::createDeviceForHostname(address)};
  return c10::make_intrusive<c10d::ProcessGroupGloo>(store, rank, size, options);
}

// NCCL's wait() only makes the current stream wait.
void Complete(const c10::intrusive_ptr<c10d::Work>& work, at::Device device) {
  work->wait();
  if (device.is_cuda()) at::accelerator::getCurrentStream(device.index()).synchronize();
}

void SumWith(const Backend& backend, const at::Tensor& tensor) {
  std::vector tensors = {tensor};
  Complete(backend->allreduce(tensors), tensor.device());
}

}  // namespace

at::Device Engine::PrepareProcess([[maybe_unused]] int local_rank) {
  // A survivor must outlive its peers. Gloo may write to one that is dead, and NCCL's watchdog
  // would end the process, or hold it up for a dump.
  std::signal(SIGPIPE, SIG_IGN);
#ifdef USE_C10D_NCCL
  setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0", /*overwrite=*/1);
  setenv("TORCH_NCCL_DUMP_ON_TIMEOUT", "0", /*overwrite=*/0);
  // Only such a communicator can be aborted while another thread is inside it.
  setenv("TORCH_NCCL_USE_COMM_NONBLOCKING", "1", /*overwrite=*/0);
  if (const auto cards = torch::cuda::device_count(); cards > 0) {
    return {at::kCUDA, static_cast<at::DeviceIndex>(local_rank % cards)};
  }
#endif
  return at::kCPU;
}

Engine::Engine(gradcoord::Job& job, at::Device device, const std::atomic<bool>& job_failed)
    : job_(job),
      device_(device),
      job_failed_(job_failed),
      store_(c10::make_intrusive<JobStore>(job)) {}

Engine::~Engine() {
  store_->Close();
  if (!backend_) return;
  backend_->abort();  // NCCL then ends without its peers. Gloo ignores it.
  // A back end's destructor joins its threads, which may be stuck.
  std::thread([backend = std::move(backend_)] {}).detach();
}

void Engine::Connect() {
  // Left alone, Gloo would listen on the address of the host's name, which is often loopback.
  const absl::StatusOr<gradcoord::Endpoint> endpoint = job_.FindEndpoint();
  if (!endpoint.ok()) throw std::runtime_error(gradcoord::Describe(endpoint.status()));

  const auto made = std::make_shared<Backend>();
  Await("connect",
        [made, store = store_, rank = job_.rank(), size = job_.world_size(), device = device_,
         address = endpoint->ip] { *made = MakeBackend(store, rank, size, device, address); });
  backend_ = std::move(*made);
  Sum(at::zeros({1}, device_));  // NCCL connects in its first collective.
}

void Engine::Sum(const at::Tensor& tensor) {
  Await("all_reduce", [backend = backend_, tensor] { SumWith(backend, tensor); });
}

void Engine::Broadcast(const at::Tensor& tensor) {
  Await("broadcast", [backend = backend_, tensor] {
    std::vector tensors = {tensor};
    Complete(backend->broadcast(tensors), tensor.device());
  });
}

std::string Engine::ShareFromRankZero(std::string bytes) {
  const at::Tensor size = at::full({1}, std::ssize(bytes), at::dtype(at::kLong).device(device_));
  Broadcast(size);
  bytes.resize(size.item<int64_t>());
  const at::Tensor view = at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte);
  const at::Tensor buffer = view.to(device_, at::kByte, /*non_blocking=*/false, /*copy=*/true);
  Broadcast(buffer);
  view.copy_(buffer);
  return bytes;
}

// Nothing can interrupt a back end that is connecting, or Gloo's wait for a frozen peer. So the
// call runs on a thread that can be left behind, and must own all that it uses.
void Engine::Await(const std::string& name, std::function<void()> call) {
  const gradcoord::EngineCall waiting = job_.InEngine(name);
  std::packaged_task<void()> task([call = std::move(call), device = device_] {
    const c10::DeviceGuard current(device);
    call();
  });
  std::future<void> done = task.get_future();
  std::thread(std::move(task)).detach();
  while (done.wait_for(std::chrono::milliseconds(10)) != std::future_status::ready) {
    if (job_failed_) Fail(name + " was given up, because the job has failed");
  }
  try {
    done.get();
  } catch (const std::exception& error) {
    Fail(name + " failed: " + error.what());
  }
}

// The abort cannot wait for the destructor: on the way there a layout frees its memory on the GPU,
// which waits for NCCL's stuck kernel. It leaves a buffer unsummed, so a throw always follows.
void Engine::Fail(const std::string& why) {
  if (backend_) backend_->abort();
  throw EngineError(why);
}
