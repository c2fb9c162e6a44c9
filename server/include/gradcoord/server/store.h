#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "gradcoord/core/time.h"

namespace gradcoord::server {

// Opaque, and different after every write. Empty for what does not exist.
using StoreVersion = std::string;

// Who leads. It has expired when a reader has seen one version for `duration`, on its own clock.
struct Lease {
  uint64_t store = 0;  // Chosen by the first writer, and kept by the rest.
  uint64_t term = 0;
  std::string holder;   // Unique to a process. Empty if it was given up.
  std::string address;  // The holder's HOST:PORT.
  Time duration{};
  StoreVersion version;
  Time age{};  // When it was read, that version was at least this old by the store's own clock.
};

struct StoredJob {
  std::string job;
  uint64_t term = 0;   // Of the leader that wrote it.
  std::string record;  // A serialised JobRecord.
  StoreVersion version;
};

// A record that cannot be used. Its job's name may be lost with it.
struct DamagedRecord {
  std::string key;
  std::string problem;   // A sentence that names it.
  StoreVersion version;  // Empty if the store itself cannot read it.
};

struct JobPage {
  std::vector<StoredJob> jobs;
  std::vector<DamagedRecord> damaged;
  std::string next;  // The position of the next page, if there is one.
};

// Where coordinators elect a leader and keep their jobs. Each write is all or nothing, and happens
// only if the stored version is still the given one.
//
// A Server shares it with whoever made it. Calls block, for a few seconds at most. The lease's
// calls come from one thread and the jobs' from another. Errors are whole sentences for an
// operator, with these codes:
//   Aborted   The version has changed.
//   DataLoss  What is stored is corrupt, or from a later release. It is left as it is.
//   others    The store is full or out of reach, or refuses. A write may or may not have happened.
class Store {
 public:
  virtual ~Store() = default;

  virtual std::string Name() const = 0;  // For messages.

  // Of a job's name and record together, if there is a limit. It never blocks.
  virtual std::optional<size_t> MaxRecordBytes() const { return std::nullopt; }

  virtual absl::StatusOr<Lease> ReadLease() = 0;  // A default one if there is none.
  virtual absl::StatusOr<StoreVersion> SwapLease(const Lease& lease) = 0;

  // Whether the holder's process is known to have ended, so that its lease need not run out.
  virtual bool HolderIsGone(const Lease& /*lease*/) { return false; }

  // What the store calls a job's record. It never blocks, and any thread may call it.
  virtual std::string KeyOf(const std::string& job) const = 0;

  // A few records, from an empty position on. One that is there throughout is on one of the pages.
  virtual absl::StatusOr<JobPage> ListJobs(const std::string& position) = 0;
  virtual absl::StatusOr<StoredJob> ReadJob(const std::string& job) = 0;  // No version if none.
  virtual absl::StatusOr<StoreVersion> SwapJob(const StoredJob& job) = 0;
  virtual absl::Status RemoveJob(const std::string& job, const StoreVersion& version) = 0;

  // Moves the record to where no listing finds it, and says where that is. Aborted if it has been
  // replaced or removed since it was found.
  virtual absl::StatusOr<std::string> SetAside(const DamagedRecord& record) = 0;
};

}  // namespace gradcoord::server
