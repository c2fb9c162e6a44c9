#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "gradcoord/server/elector.h"
#include "gradcoord/server/store.h"

namespace gradcoord::server {

// The jobs' records, as the leader of one term keeps them. It never changes a record of a later
// term, and tells the elector if it finds one. StoreThreads owns it, on the jobs' thread. Calls
// block. Not thread-safe.
class RecordWriter {
 public:
  RecordWriter(Store& store, Elector& elector, uint64_t term)
      : store_(store), elector_(elector), term_(term) {}

  uint64_t term() const { return term_; }

  // Writes every record again in this term, so that no write of an earlier leader can land on it,
  // and returns them. It may be called again after a failure.
  absl::StatusOr<std::vector<StoredJob>> TakeOver();

  // Stores a record, or removes the job's. After success, every later leader will find it so.
  absl::Status Write(const std::string& job, const std::optional<std::string>& record);

 private:
  absl::Status Fence(StoredJob& job);
  absl::Status TryWrite(const std::string& job, const std::optional<std::string>& record);
  absl::Status CheckTerm(const StoredJob& job);
  absl::Status CheckLease() const;

  Store& store_;
  Elector& elector_;
  const uint64_t term_;
  std::map<std::string, StoreVersion> versions_;  // Of records whose last write succeeded.
};

}  // namespace gradcoord::server
