#pragma once

#include <atomic>
#include <functional>
#include <stdexcept>
#include <string>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "gradcoord/worker/job.h"
#include "job_store.h"

// A collective failed or was given up, which is usually a symptom of another rank's fault.
struct EngineError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Moves tensors among the ranks of one epoch, through c10d's Gloo on the CPU or its NCCL on a GPU.
// The training thread owns it, and destroys it before the job rejoins.
//
// A call returns when its result is complete, also on a GPU, or throws an EngineError. It throws
// soon after `job_failed` is set, however stuck the back end is. An abandoned collective may still
// write to its tensor, so never give it one that the next epoch needs.
class Engine {
 public:
  // Call it once, before the process has other threads. Returns the device to train on.
  static at::Device PrepareProcess(int local_rank);

  Engine(gradcoord::Job& job, at::Device device, const std::atomic<bool>& job_failed);
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  // Every rank calls these, in the same order.
  void Connect();
  void Sum(const at::Tensor& tensor);
  std::string ShareFromRankZero(std::string bytes);

 private:
  void Broadcast(const at::Tensor& tensor);
  void Await(const std::string& name, std::function<void()> call);
  [[noreturn]] void Fail(const std::string& why);

  gradcoord::Job& job_;
  const at::Device device_;
  const std::atomic<bool>& job_failed_;
  const c10::intrusive_ptr<JobStore> store_;
  c10::intrusive_ptr<c10d::Backend> backend_;
};
