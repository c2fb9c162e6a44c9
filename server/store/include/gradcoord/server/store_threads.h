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
#include <vector>

#include "absl/status/status.h"
#include "gradcoord/server/elector.h"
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

  // How things stand, and what has happened since the last Poll.
  //
  // Here `leading` also means that it has taken over the jobs of `term`, and `known` that it leads,
  // has found a leader, or has failed once. `failure` is why the store cannot be used just now.
  struct Report : Elector::Standing {
    bool has_lease = false;
    absl::Status lease_failure;  // The failure, if it concerns the lease. It names no job.

    std::vector<StoredJob> jobs;   // In the first report of a term that it leads.
    std::vector<Written> written;  // Of this term, in order.
  };

  // `wake` is called on those threads when a Poll may be worth while. The lease's end needs none.
  StoreThreads(std::shared_ptr<Store> store, std::string address, Time duration,
               std::function<void()> wake);

  // Resigns, and waits for the store's calls to end.
  ~StoreThreads();

  Report Poll();

  // Stores a record, or removes the job's. It is dropped, unanswered, if `term` is over.
  void Write(uint64_t term, std::string job, std::optional<std::string> record);

  // Gives up the lease, soon, and for good. Reports go on saying who leads.
  void Resign();

 private:
  struct Request {
    uint64_t term;
    std::string job;
    std::optional<std::string> record;
  };

  void KeepLease();
  void KeepJobs();

  const std::shared_ptr<Store> store_;
  const std::function<void()> wake_;
  Elector elector_;

  std::mutex mutex_;
  std::condition_variable changed_;
  bool resigning_ = false;
  bool stopping_ = false;
  uint64_t elected_term_ = 0;  // Or 0. The lease's thread sets it.
  uint64_t taken_term_ = 0;    // The last whose jobs were taken over.
  absl::Status jobs_failure_;  // Of the last takeover or write in `elected_term_`.
  std::vector<StoredJob> jobs_;
  std::deque<Request> requests_;
  std::vector<Written> written_;

  std::thread lease_thread_;
  std::thread jobs_thread_;
};

}  // namespace gradcoord::server
