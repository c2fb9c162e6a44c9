#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "context.h"
#include "gradcoord/v1/record.pb.h"

namespace gradcoord::server {

// A job's record, and how much of it the store has. Its Job owns it. Not thread-safe.
//
// Each change makes a new version. At most one write is outstanding, and it carries the newest
// version, so versions are stored in order. With no store, each counts as stored at once.
class StoredRecord {
 public:
  // Each write also has the `history` of that moment, if one is given and the store has room.
  StoredRecord(const std::string& job, CoordinatorContext& context,
               const v1::JobHistory* history = nullptr);

  // Of the last epoch to form. Before the first it has only the job's name.
  const v1::JobRecord& get() const { return record_; }
  const std::string& job() const { return record_.job(); }

  // It is what the store has, so it is no change.
  void Load(const v1::JobRecord& record) {
    record_ = record;
    record_.clear_history();
  }
  // Starts a new version, for the caller to edit at once.
  v1::JobRecord& Change();
  void End(Time ended_at);  // A new version, which is the job's post-mortem.
  void Remove();            // From the store, for good.

  uint64_t version() const { return version_; }
  bool Stored(uint64_t version) const { return !context_.leadership || stored_version_ >= version; }
  bool stored() const { return Stored(version_); }

  const std::optional<Error>& failure() const { return failure_; }  // Of the last write.
  bool writable() const { return context_.has_lease && !failure_; }

  void WriteIfDue(Time now);
  // Returns whether a write was outstanding.
  bool OnStored(const std::optional<Error>& failure, Time now);

 private:
  CoordinatorContext& context_;
  const v1::JobHistory* history_;
  v1::JobRecord record_;
  std::optional<Time> ended_at_;
  bool removed_ = false;
  uint64_t version_ = 0;
  uint64_t stored_version_ = 0;
  std::optional<uint64_t> writing_version_;
  std::optional<Error> failure_;
  Time next_write_{};
};

}  // namespace gradcoord::server
