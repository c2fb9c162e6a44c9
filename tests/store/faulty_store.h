#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "gradcoord/server/store.h"

namespace gradcoord::server {

// What several FaultyStores share.
struct Shelf {
  std::recursive_mutex mutex;
  Lease lease;
  std::map<std::string, StoredJob> jobs;
  std::map<std::string, StoredJob> aside;
  std::set<std::string> stuck;  // Jobs that cannot be written.
  int writes = 0;
};

// One process's view of a store in memory, over a link that fails as it is told to. Thread-safe.
class FaultyStore final : public Store {
 public:
  enum class Fault {
    kLoseWrite,  // Each of these three is reported as a failure.
    kLoseReply,
    kDelay,  // The write is tried when Deliver is called.
  };

  explicit FaultyStore(std::shared_ptr<Shelf> shelf) : shelf_(std::move(shelf)) {}

  void FailNextWrite(Fault fault) {
    Locked([&] { faults_.push_back(fault); });
  }
  // `action` runs when the next write has set out, but before it arrives.
  void BeforeNextWrite(std::function<void()> action) {
    Locked([&] { before_ = std::move(action); });
  }
  void FailEveryCall(absl::Status status) {
    Locked([&] { outage_ = std::move(status); });
  }
  void Mend() { FailEveryCall(absl::OkStatus()); }
  void ReportHolderGone() {
    Locked([&] { holder_gone_ = true; });
  }

  // What became of the oldest delayed write.
  absl::Status Deliver() {
    const std::lock_guard lock(shelf_->mutex);
    const auto write = std::move(delayed_.at(0));
    delayed_.pop_front();
    return write().status();
  }

  std::string Name() const override { return "the shelf"; }

  absl::StatusOr<Lease> ReadLease() override {
    const std::lock_guard lock(shelf_->mutex);
    if (!outage_.ok()) return outage_;
    return shelf_->lease;
  }

  absl::StatusOr<StoreVersion> SwapLease(const Lease& lease) override {
    return Send([this, lease]() -> absl::StatusOr<StoreVersion> {
      if (shelf_->lease.version != lease.version) return absl::AbortedError("the lease changed");
      shelf_->lease = lease;
      return shelf_->lease.version = std::to_string(++shelf_->writes);
    });
  }

  bool HolderIsGone(const Lease& /*lease*/) override {
    const std::lock_guard lock(shelf_->mutex);
    return holder_gone_;
  }

  std::string KeyOf(const std::string& job) const override { return job; }

  absl::StatusOr<JobPage> ListJobs(const std::string& position) override {
    const std::lock_guard lock(shelf_->mutex);
    if (!outage_.ok()) return outage_;
    JobPage page;
    auto next = shelf_->jobs.lower_bound(position);
    for (; next != shelf_->jobs.end() && page.jobs.size() < 16; ++next) {
      page.jobs.push_back(next->second);
    }
    if (next != shelf_->jobs.end()) page.next = next->first;
    return page;
  }

  absl::StatusOr<StoredJob> ReadJob(const std::string& job) override {
    const std::lock_guard lock(shelf_->mutex);
    if (!outage_.ok()) return outage_;
    return Find(job);
  }

  absl::StatusOr<StoreVersion> SwapJob(const StoredJob& job) override {
    return Send([this, job]() -> absl::StatusOr<StoreVersion> {
      if (shelf_->stuck.contains(job.job)) return absl::UnavailableError("the job is stuck");
      if (Find(job.job).version != job.version) return absl::AbortedError("the job changed");
      return (shelf_->jobs[job.job] = job).version = std::to_string(++shelf_->writes);
    });
  }

  absl::Status RemoveJob(const std::string& job, const StoreVersion& version) override {
    const auto remove = [this, job, version]() -> absl::StatusOr<StoreVersion> {
      if (Find(job).version != version) return absl::AbortedError("the job changed");
      shelf_->jobs.erase(job);
      return StoreVersion();
    };
    return Send(remove).status();
  }

  absl::StatusOr<std::string> SetAside(const DamagedRecord& record) override {
    return Send([this, record]() -> absl::StatusOr<std::string> {
      if (Find(record.key).version != record.version) return absl::AbortedError("the job changed");
      shelf_->aside.insert(shelf_->jobs.extract(record.key));
      return "a note on the side";
    });
  }

 private:
  using Write = std::function<absl::StatusOr<StoreVersion>()>;

  void Locked(const std::function<void()>& action) {
    const std::lock_guard lock(shelf_->mutex);
    action();
  }

  StoredJob Find(const std::string& job) const {
    const auto found = shelf_->jobs.find(job);
    return found == shelf_->jobs.end() ? StoredJob{job} : found->second;
  }

  absl::StatusOr<StoreVersion> Send(const Write& write) {
    const std::lock_guard lock(shelf_->mutex);
    if (before_) std::exchange(before_, nullptr)();
    if (!outage_.ok()) return outage_;
    if (faults_.empty()) return write();
    const Fault fault = faults_.front();
    faults_.pop_front();
    if (fault == Fault::kLoseReply) write().IgnoreError();
    if (fault == Fault::kDelay) delayed_.push_back(write);
    return absl::DeadlineExceededError("the shelf did not answer");
  }

  const std::shared_ptr<Shelf> shelf_;
  std::deque<Fault> faults_;
  std::deque<Write> delayed_;
  std::function<void()> before_;
  absl::Status outage_;
  bool holder_gone_ = false;
};

}  // namespace gradcoord::server
