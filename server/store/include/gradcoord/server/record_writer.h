#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "gradcoord/server/elector.h"
#include "gradcoord/server/store.h"

namespace gradcoord::server {

// The jobs' records, as the leader of one term keeps them. It never changes a record of a later
// term, and tells the elector if it finds one. StoreThreads owns it, on the jobs' thread. Calls
// block. Not thread-safe.
//
// It takes a job over by writing its record again in this term, so that no write of an earlier
// leader can land on it. Jobs share nothing, so it is enough to do that before the job is served.
// A record that cannot be used is set aside, and its job then has none.
class RecordWriter {
 public:
  // What is wrong with a record that the store could read, or nothing.
  using Check = std::function<std::optional<std::string>(const StoredJob&)>;

  struct Findings {
    std::vector<StoredJob> jobs;           // Each once. One that has no record has no version.
    std::vector<DamagedRecord> set_aside;  // Each `problem` says where it is now.
  };

  RecordWriter(Store& store, Elector& elector, uint64_t term, Check check = nullptr)
      : store_(store), elector_(elector), term_(term), check_(std::move(check)) {}

  // Takes over one job, unless it has already.
  absl::Status Take(const std::string& job);
  // Lists a few more records, or takes over one that is listed. One that fails goes to the back.
  absl::Status TakeNext();
  bool has_all() const { return listed_all_ && pending_.empty() && failed_.empty(); }
  size_t listed() const { return listed_; }

  Findings& findings() { return findings_; }  // The caller acts on them and clears them.

  // Stores a record, or removes the job's. After success, every later leader will find it so. The
  // job must have been taken over, or all must.
  absl::Status Write(const std::string& job, const std::optional<std::string>& record);

 private:
  using Listed = std::variant<StoredJob, DamagedRecord>;

  absl::Status ListMore();
  absl::Status Take(const std::string& job, absl::StatusOr<StoredJob> found);
  absl::StatusOr<StoredJob> Fence(const std::string& job, absl::StatusOr<StoredJob> found);
  absl::Status SetAside(DamagedRecord record);
  absl::Status TryWrite(const std::string& job, const std::optional<std::string>& record);
  absl::Status CheckTerm(const StoredJob& job);
  absl::Status CheckLease() const;

  Store& store_;
  Elector& elector_;
  const uint64_t term_;
  const Check check_;
  std::map<std::string, StoreVersion> versions_;  // Of records whose last write succeeded.
  Findings findings_;

  std::set<std::string> taken_;
  std::string position_;  // Of the next page.
  size_t listed_ = 0;
  bool listed_all_ = false;
  std::deque<Listed> pending_;
  std::deque<Listed> failed_;  // They are tried again when all have been listed.
};

}  // namespace gradcoord::server
