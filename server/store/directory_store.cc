#include "gradcoord/server/directory_store.h"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "gradcoord/core/files.h"
#include "gradcoord/credentials/digest.h"
#include "sealed.h"
#include "staging.h"

namespace gradcoord::server {
namespace {

using Fields = std::span<const std::string_view>;
using std::to_string;

constexpr std::array<std::string_view, 5> kLeaseFields = {"store", "term", "holder", "address",
                                                          "duration_us"};
constexpr std::array<std::string_view, 3> kJobFields = {"job", "term", "record"};
constexpr const char* kLease = "lease";
constexpr const char* kJobs = "jobs";
constexpr const char* kHolders = "holders";
constexpr const char* kStaging = "staging";
constexpr const char* kDamaged = "damaged";
constexpr int kPageFiles = 64;
constexpr size_t kLargestFileBytes = size_t{256} << 20;
constexpr size_t kReadableBytes = 40;
constexpr size_t kHashDigits = 32;

// Safe whatever the name holds, and on file systems that ignore case.
std::string FileName(const std::string& name, const char* extension) {
  std::string readable = name.substr(0, kReadableBytes);
  std::replace_if(
      readable.begin(), readable.end(), [](char c) { return !absl::ascii_isalnum(c); }, '_');
  return readable + "-" + credentials::Sha256Hex(name).substr(0, kHashDigits) + extension;
}

absl::Status Damaged(const Path& path, const std::string& problem) {
  const bool lease = path.filename() == kLease;
  return absl::DataLossError(
      "the store's file " + path.string() + " " + problem +
      (lease ? ". It is left as it is. To go on, move it away; the jobs are kept." : ""));
}

// Whether a job's file is at fault, and not the process or the whole disk.
bool IsFaultOfFile(const Path& path, std::error_code error) {
  constexpr std::array kFaults = {EACCES, EPERM, EIO, EISDIR, ELOOP, ENXIO, EBADMSG, EUCLEAN};
  return path.extension() == ".job" && std::ranges::count(kFaults, error.value()) > 0;
}

// With no values if there is no such file.
absl::StatusOr<Unsealed> Load(const Path& path, Fields fields) {
  InputFile file(path);
  if (file.error().value() == ENOENT) return Unsealed{};
  if (file.size() > kLargestFileBytes) return Damaged(path, "is corrupt: it is too large");
  const std::string bytes = file.Read(file.size());
  if (IsFaultOfFile(path, file.error())) {
    return Damaged(path, "cannot be read: " + file.error().message());
  }
  if (file.error()) return FileError("read", path, file.error());
  if (!file.is_regular()) return Damaged(path, "is corrupt: it is not a plain file");
  absl::StatusOr<Unsealed> unsealed = Unseal(fields, bytes);
  return unsealed.ok() ? unsealed : Damaged(path, std::string{unsealed.status().message()});
}

// The kernel frees a lock when its process ends, and only a free one is ever deleted.
bool IsFree(const Path& lock) {
  const Descriptor file = OpenFile(lock, O_RDONLY);
  return file.is_open() ? flock(file.get(), LOCK_SH | LOCK_NB) == 0 : errno == ENOENT;
}

class DirectoryStore final : public Store {
 public:
  explicit DirectoryStore(const Path& root) : root_(root), staging_(root / kStaging) {}

  ~DirectoryStore() override {
    if (lock_.is_open()) unlink(LockOf(holder_).c_str());
  }

  absl::Status Prepare() const {
    for (const Path& folder : {root_, root_ / kJobs, root_ / kHolders, root_ / kStaging}) {
      std::error_code error;
      std::filesystem::create_directories(folder, error);
      if (error) return FileError("make the directory", folder, error);
    }
    if (const std::error_code error = Sync(root_)) return FileError("sync", root_, error);
    staging_.Sweep();  // First, as it may free the room that the trial needs.
    const Path trial = LockOf(RandomHex());
    absl::Status status = staging_.Swap(trial, "trial", absl::OkStatus);
    unlink(trial.c_str());
    return status;
  }

  std::string Name() const override { return root_.string(); }

  absl::StatusOr<Lease> ReadLease() override {
    const auto file = Load(root_ / kLease, kLeaseFields);
    if (!file.ok()) return file.status();
    const std::vector<std::string>& values = file->values;
    if (values.empty()) return Lease{};
    Lease lease{.holder = values[2], .address = values[3], .version = file->checksum};
    int64_t duration_us = 0;
    if (!absl::SimpleAtoi(values[0], &lease.store) || !absl::SimpleAtoi(values[1], &lease.term) ||
        !absl::SimpleAtoi(values[4], &duration_us)) {
      return Damaged(root_ / kLease, "is corrupt: a number is malformed");
    }
    lease.duration = Time(duration_us);
    return lease;
  }

  absl::StatusOr<StoreVersion> SwapLease(const Lease& lease) override {
    if (absl::Status status = ShowPresence(lease.holder); !status.ok()) return status;
    const std::array values = {to_string(lease.store), to_string(lease.term), lease.holder,
                               lease.address, to_string(lease.duration.count())};
    return Save(root_ / kLease, kLeaseFields, values, lease.version);
  }

  bool HolderIsGone(const Lease& lease) override { return IsFree(LockOf(lease.holder)); }

  std::string KeyOf(const std::string& job) const override { return FileName(job, ".job"); }

  absl::StatusOr<JobPage> ListJobs(const std::string& position) override {
    // A new leader starts here. With the old one's claims gone, no file moves under the listing.
    if (position.empty()) staging_.Sweep();
    std::error_code error;
    const std::vector<Path> paths = ListFolder(root_ / kJobs, "*.job", &error);
    if (error) return FileError("list", root_ / kJobs, error);
    JobPage page;
    auto next = std::ranges::lower_bound(paths, root_ / kJobs / position);
    for (int count = 0; next != paths.end() && count < kPageFiles; ++next, ++count) {
      absl::StatusOr<StoredJob> job = LoadJob(*next);
      if (absl::IsDataLoss(job.status())) {
        page.damaged.push_back({next->filename(), std::string{job.status().message()}});
      } else if (!job.ok()) {
        return job.status();
      } else if (!job->version.empty()) {
        page.jobs.push_back(*std::move(job));
      }
    }
    if (next != paths.end()) page.next = next->filename();
    return page;
  }

  absl::StatusOr<StoredJob> ReadJob(const std::string& job) override {
    absl::StatusOr<StoredJob> stored = LoadJob(FileOf(job));
    if (stored.ok()) stored->job = job;
    return stored;
  }

  absl::StatusOr<StoreVersion> SwapJob(const StoredJob& job) override {
    const std::array values = {job.job, to_string(job.term), job.record};
    return Save(FileOf(job.job), kJobFields, values, job.version);
  }

  absl::Status RemoveJob(const std::string& job, const StoreVersion& version) override {
    const Path path = FileOf(job);
    const auto check = [&] { return Expect(path, kJobFields, version); };
    return version.empty() ? check() : staging_.Swap(path, std::nullopt, check);
  }

  absl::StatusOr<std::string> SetAside(const DamagedRecord& record) override {
    const Path path = root_ / kJobs / record.key;
    const Path aside = root_ / kDamaged / (path.stem().string() + "." + RandomHex());
    std::error_code error;
    std::filesystem::create_directory(aside.parent_path(), error);
    if (error) return FileError("make the directory", aside.parent_path(), error);
    absl::Status status = staging_.Move(path, aside, [&] {
      const absl::StatusOr<StoredJob> job = LoadJob(path);
      if (absl::IsDataLoss(job.status())) return absl::OkStatus();
      if (!job.ok() || (job->version == record.version && !record.version.empty())) {
        return job.status();
      }
      return absl::AbortedError("another coordinator has changed " + path.string());
    });
    if (!status.ok()) return status;
    return aside.string();
  }

 private:
  Path FileOf(const std::string& job) const { return root_ / kJobs / KeyOf(job); }

  Path LockOf(const std::string& holder) const {
    return root_ / kHolders / FileName(holder, ".lock");
  }

  static absl::Status Expect(const Path& path, Fields fields, const StoreVersion& version) {
    const auto file = Load(path, fields);
    if (!file.ok() || file->checksum == version) return file.status();
    return absl::AbortedError("another coordinator has changed " + path.string());
  }

  absl::StatusOr<StoreVersion> Save(const Path& path, Fields fields,
                                    std::span<const std::string> values,
                                    const StoreVersion& version) const {
    const Sealed sealed = Seal(fields, values);
    absl::Status status =
        staging_.Swap(path, sealed.bytes, [&] { return Expect(path, fields, version); });
    if (!status.ok()) return status;
    return sealed.checksum;
  }

  absl::StatusOr<StoredJob> LoadJob(const Path& path) const {
    const auto file = Load(path, kJobFields);
    if (!file.ok()) return file.status();
    const std::vector<std::string>& values = file->values;
    if (values.empty()) return StoredJob{};
    StoredJob job{.job = values[0], .record = values[2], .version = file->checksum};
    if (!absl::SimpleAtoi(values[1], &job.term)) {
      return Damaged(path, "is corrupt: its term is malformed");
    }
    if (FileOf(job.job) != path) {
      return Damaged(path, "has the wrong name, which is " + FileOf(job.job).filename().string());
    }
    return job;
  }

  // Takes the lock that tells others that `holder` lives, and deletes those of the dead.
  absl::Status ShowPresence(const std::string& holder) {
    if (holder.empty()) return absl::OkStatus();
    if (holder == holder_ && access(LockOf(holder).c_str(), F_OK) == 0) return absl::OkStatus();
    absl::StatusOr<Descriptor> lock = staging_.CreateLocked(LockOf(holder));
    if (!lock.ok()) return lock.status();
    lock_ = *std::move(lock);
    holder_ = holder;
    for (const Path& other : ListFolder(root_ / kHolders, "*.lock")) {
      if (IsFree(other)) unlink(other.c_str());
    }
    return absl::OkStatus();
  }

  const Path root_;
  const Staging staging_;
  std::string holder_;  // These two belong to the lease's thread.
  Descriptor lock_{-1};
};

}  // namespace

absl::StatusOr<std::unique_ptr<Store>> OpenDirectoryStore(const std::string& directory) {
  if (directory.empty()) return absl::InvalidArgumentError("the store's directory has no name");
  auto store = std::make_unique<DirectoryStore>(directory);
  if (const absl::Status status = store->Prepare(); !status.ok()) {
    return absl::UnavailableError("cannot keep state in " + directory + ": " +
                                  std::string{status.message()});
  }
  return store;
}

}  // namespace gradcoord::server
