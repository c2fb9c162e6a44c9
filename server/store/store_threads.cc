#include "gradcoord/server/store_threads.h"

#include <algorithm>
#include <chrono>
#include <iterator>
#include <utility>

namespace gradcoord::server {
namespace {

// So many are taken over before the server says that it has started, and so are in its status.
constexpr size_t kFewJobs = 8;

}  // namespace

StoreThreads::StoreThreads(std::shared_ptr<Store> store, std::string address, Time duration,
                           RecordWriter::Check check, std::function<void()> wake)
    : store_(std::move(store)),
      check_(std::move(check)),
      wake_(std::move(wake)),
      elector_(*store_, std::move(address), duration),
      lease_thread_([this] { KeepLease(); }),
      jobs_thread_([this] { KeepJobs(); }) {}

StoreThreads::~StoreThreads() {
  {
    const std::lock_guard lock(mutex_);
    resigning_ = stopping_ = true;
  }
  changed_.notify_all();
  jobs_thread_.join();
  lease_thread_.join();
}

StoreThreads::Report StoreThreads::Poll() {
  const std::lock_guard lock(mutex_);
  const Elector::Standing standing = elector_.standing();
  Report report = {standing};
  report.leading = standing.leading && standing.term == taken_term_ && !resigning_;
  report.has_lease = report.leading && elector_.Holds(standing.term);
  report.failure = standing.failure.ok() ? jobs_failure_ : standing.failure;
  report.lease_failure = standing.failure;
  report.has_all_jobs = report.leading && has_all_jobs_;
  const bool ready = report.leading && (has_all_jobs_ || has_many_jobs_);
  report.known = standing.known && (ready || !standing.leading || !report.failure.ok());
  if (report.leading) report.news = std::exchange(news_, {});
  return report;
}

void StoreThreads::Write(uint64_t term, std::string job, std::optional<std::string> record) {
  const std::lock_guard lock(mutex_);
  requests_.push_back({term, std::move(job), /*is_write=*/true, std::move(record)});
  changed_.notify_all();
}

void StoreThreads::Take(uint64_t term, std::string job) {
  const std::lock_guard lock(mutex_);
  requests_.push_back({term, std::move(job), /*is_write=*/false});
  changed_.notify_all();
}

void StoreThreads::Resign() {
  const std::lock_guard lock(mutex_);
  resigning_ = true;
  changed_.notify_all();
}

void StoreThreads::KeepLease() {
  bool resigned = false;
  std::unique_lock lock(mutex_);
  while (!resigned || !stopping_) {
    const bool resign = resigning_ && !resigned;
    lock.unlock();
    Time wait = elector_.poll_interval();
    if (resign) {
      elector_.Resign();
      resigned = true;
    } else {
      wait = elector_.Step();
    }
    const Elector::Standing standing = elector_.standing();

    lock.lock();
    if (const uint64_t term = standing.leading ? standing.term : 0; term != elected_term_) {
      elected_term_ = term;
      jobs_failure_ = absl::OkStatus();
      changed_.notify_all();
    }
    lock.unlock();
    wake_();
    lock.lock();
    // One that has resigned is about to end, and wants to name its successor first.
    changed_.wait_for(lock, resigned ? wait / 10 : wait, [&] {
      return stopping_ || resigning_ != resigned || elector_.standing().leading != standing.leading;
    });
  }
}

void StoreThreads::KeepJobs() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(
        lock, [&] { return resigning_ || (elected_term_ != 0 && elected_term_ != taken_term_); });
    if (resigning_) return;
    taken_term_ = elected_term_;
    has_all_jobs_ = has_many_jobs_ = false;
    news_ = {};
    RecordWriter writer(*store_, elector_, taken_term_, check_);
    Serve(writer, taken_term_, lock);
  }
}

// Until the term is over. The lock is not held while it calls the store.
void StoreThreads::Serve(RecordWriter& writer, uint64_t term, std::unique_lock<std::mutex>& lock) {
  const auto over = [&] { return resigning_ || term != elected_term_; };
  const auto needed = [&] { return over() || !requests_.empty(); };
  auto next_take = std::chrono::steady_clock::now();
  while (true) {
    lock.unlock();
    wake_();
    lock.lock();
    if (has_all_jobs_) {
      changed_.wait(lock, needed);
    } else {
      changed_.wait_until(lock, next_take, needed);
    }
    if (over()) return;
    std::optional<Request> request;
    if (!requests_.empty()) {
      request = std::move(requests_.front());
      requests_.pop_front();
      if (request->term != term) continue;
    }

    lock.unlock();
    const Time began = LeaseClock();
    const absl::Status status = !request            ? writer.TakeNext()
                                : request->is_write ? writer.Write(request->job, request->record)
                                                    : writer.Take(request->job);
    lock.lock();
    RecordWriter::Findings found = std::exchange(writer.findings(), {});
    std::ranges::move(found.jobs, std::back_inserter(news_.taken));
    std::ranges::move(found.set_aside, std::back_inserter(news_.set_aside));
    if (request && request->is_write) {
      news_.written.push_back({request->job, status, LeaseClock() - began});
    } else if (request && !status.ok()) {
      news_.not_taken.emplace_back(request->job, status);
    } else if (!status.ok()) {
      next_take = std::chrono::steady_clock::now() + elector_.poll_interval();
    }
    has_all_jobs_ = writer.has_all();
    has_many_jobs_ = writer.listed() > kFewJobs;
    // A term that is over is no fault of the store.
    if (!over() && elector_.standing().leading) jobs_failure_ = status;
    changed_.notify_all();
  }
}

}  // namespace gradcoord::server
