#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <mutex>
#include <stdexcept>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>
#include <vector>

#include "gradcoord/worker/job.h"

// A c10d store on the keys of one epoch, through which Gloo and NCCL find their peers. No rank
// hosts it, so any rank may die. A key can be set only once, which is all that they need.
//
// The Engine shares it with torch, whose threads may call it at any time and keep it for longer.
class JobStore : public c10d::Store {
 public:
  explicit JobStore(gradcoord::Job& job) : job_(job) {}

  // Call it before the job rejoins or closes. After it, no thread reaches the job through here.
  void Close() {
    closed_ = true;
    const std::lock_guard wait_for_calls(mutex_);
  }

  void set(const std::string& key, const std::vector<uint8_t>& value) override {
    const std::unique_lock lock = LockIfOpen();
    const absl::Status status = job_.SetKey(key, std::string(value.begin(), value.end()));
    if (!status.ok()) throw std::runtime_error(gradcoord::Describe(status));
  }

  std::vector<uint8_t> get(const std::string& key) override { return Get(key, getTimeout()); }

  void wait(const std::vector<std::string>& keys) override { wait(keys, getTimeout()); }

  void wait(const std::vector<std::string>& keys,
            const std::chrono::milliseconds& timeout) override {
    for (const std::string& key : keys) Get(key, timeout);
  }

  bool check(const std::vector<std::string>& keys) override {
    try {
      wait(keys, std::chrono::milliseconds(1));
      return true;
    } catch (const std::runtime_error&) {
      return false;
    }
  }

  c10::intrusive_ptr<c10d::Store> clone() override {
    return c10::intrusive_ptr<JobStore>::reclaim_copy(this);
  }

  int64_t add(const std::string&, int64_t) override { Refuse("add"); }
  bool deleteKey(const std::string&) override { Refuse("deleteKey"); }
  int64_t getNumKeys() override { Refuse("getNumKeys"); }

 private:
  // It waits in slices, so that Close need not wait for a key that a dead rank was to set.
  std::vector<uint8_t> Get(const std::string& key, std::chrono::milliseconds timeout) {
    constexpr std::chrono::milliseconds kSlice{100};
    const bool is_limited = timeout != kNoTimeout;
    const auto deadline = std::chrono::steady_clock::now() + timeout;
    while (true) {
      const std::unique_lock lock = LockIfOpen();
      const absl::StatusOr<std::string> value =
          job_.GetKey(key, is_limited ? std::min(timeout, kSlice) : kSlice);
      if (value.ok()) return {value->begin(), value->end()};
      const bool is_unset =
          gradcoord::ErrorOf(value.status())->kind == gradcoord::ErrorKind::kUnavailable;
      if (!is_unset || (is_limited && std::chrono::steady_clock::now() >= deadline)) {
        throw std::runtime_error(gradcoord::Describe(value.status()));
      }
    }
  }

  std::unique_lock<std::mutex> LockIfOpen() {
    std::unique_lock lock(mutex_);
    if (closed_) throw std::runtime_error("the store ended with its epoch");
    return lock;
  }

  [[noreturn]] static void Refuse(const std::string& call) {
    throw std::logic_error("a store on a job's keys has no " + call);
  }

  gradcoord::Job& job_;
  std::atomic<bool> closed_ = false;
  std::mutex mutex_;  // Held around each call of the job.
};
