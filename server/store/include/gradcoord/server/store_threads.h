#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "gradcoord/server/elector.h"
#include "gradcoord/server/record_writer.h"
#include "gradcoord/server/store.h"

namespace gradcoord::server {

// Runs an Elector and each term's RecordWriter on a thread each, so that the thread that serves
// workers never waits for the store. The server's Host owns it. Thread-safe.
class StoreThreads {
 public:
  struct Written {
    std::string job;
    absl::Status status;
    Time duration;
  };

  // Of the term that it leads, in order.
  struct News {
    std::vector<StoredJob> taken;  // As in RecordWriter::Findings.
    std::vector<DamagedRecord> set_aside;
    std::vector<std::pair<std::string, absl::Status>> not_taken;  // Of the jobs given to Take.
    std::vector<Written> written;
  };

  // How things stand, and what has happened since the last Poll.
  //
  // Here `known` means that it has found a leader, has failed once, or leads and has taken over
  // all jobs if they are few. `failure` is why the store cannot be used just now.
  struct Report : Elector::Standing {
    bool has_lease = false;
    absl::Status lease_failure;  // The failure, if it concerns the lease. It names no job.

    bool has_all_jobs = false;
    News news;
  };

  // `wake` is called on those threads when a Poll may be worth while. The lease's end needs none.
  StoreThreads(std::shared_ptr<Store> store, std::string address, Time duration,
               RecordWriter::Check check, std::function<void()> wake);

  // Resigns, and waits for the store's calls to end.
  ~StoreThreads();

  Report Poll();

  // Stores a record, or removes the job's. It is dropped, unanswered, if `term` is over.
  void Write(uint64_t term, std::string job, std::optional<std::string> record);

  // Takes this job over ahead of the rest, which it goes through whenever it is idle. It too is
  // dropped if `term` is over.
  void Take(uint64_t term, std::string job);

  // Gives up the lease, soon, and for good. Reports go on saying who leads.
  void Resign();

 private:
  struct Request {
    uint64_t term;
    std::string job;
    bool is_write;  // Or else a job to take over.
    std::optional<std::string> record;
  };

  void KeepLease();
  void KeepJobs();
  void Serve(RecordWriter& writer, uint64_t term, std::unique_lock<std::mutex>& lock);

  const std::shared_ptr<Store> store_;
  const RecordWriter::Check check_;
  const std::function<void()> wake_;
  Elector elector_;

  std::mutex mutex_;
  std::condition_variable changed_;
  bool resigning_ = false;
  bool stopping_ = false;
  uint64_t elected_term_ = 0;  // Or 0. The lease's thread sets it.
  uint64_t taken_term_ = 0;    // The last for which the jobs' thread has made a writer.
  absl::Status jobs_failure_;  // Of the last takeover or write in `elected_term_`.
  bool has_all_jobs_ = false;
  bool has_many_jobs_ = false;
  std::deque<Request> requests_;
  News news_;

  std::thread lease_thread_;
  std::thread jobs_thread_;
};

}  // namespace gradcoord::server
