#include "gradcoord/server/store_threads.h"

#include <utility>

#include "gradcoord/server/record_writer.h"

namespace gradcoord::server {

StoreThreads::StoreThreads(std::shared_ptr<Store> store, std::string address, Time duration,
                           std::function<void()> wake)
    : store_(std::move(store)),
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
  report.known = standing.known && (report.leading || !standing.leading || !report.failure.ok());
  if (report.leading) {
    report.jobs.swap(jobs_);
    report.written.swap(written_);
  }
  return report;
}

void StoreThreads::Write(uint64_t term, std::string job, std::optional<std::string> record) {
  const std::lock_guard lock(mutex_);
  requests_.push_back({term, std::move(job), std::move(record)});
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
  std::optional<RecordWriter> writer;
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] {
      return resigning_ || !requests_.empty() ||
             (elected_term_ != 0 && elected_term_ != taken_term_);
    });
    if (resigning_) return;
    const uint64_t term = elected_term_;
    std::erase_if(requests_, [&](const Request& request) { return request.term != term; });
    if (term == 0 || (term == taken_term_ && requests_.empty())) continue;

    absl::Status status;
    if (term != taken_term_) {
      lock.unlock();
      if (!writer || writer->term() != term) writer.emplace(*store_, elector_, term);
      absl::StatusOr<std::vector<StoredJob>> jobs = writer->TakeOver();
      lock.lock();
      status = jobs.status();
      if (jobs.ok()) {
        taken_term_ = term;
        jobs_ = *std::move(jobs);
        written_.clear();
      }
    } else {
      const Request request = std::move(requests_.front());
      requests_.pop_front();
      lock.unlock();
      const Time began = LeaseClock();
      status = writer->Write(request.job, request.record);
      lock.lock();
      written_.push_back({request.job, status, LeaseClock() - began});
    }
    // A term that is over is no fault of the store.
    if (term == elected_term_ && elector_.standing().leading) jobs_failure_ = status;
    changed_.notify_all();
    lock.unlock();
    wake_();
    lock.lock();
    if (term != taken_term_) {
      changed_.wait_for(lock, elector_.poll_interval(),
                        [&] { return resigning_ || term != elected_term_; });
    }
  }
}

}  // namespace gradcoord::server
