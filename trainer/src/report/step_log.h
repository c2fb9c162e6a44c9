#pragma once

#include <sys/types.h>

#include <string>
#include <utility>

#include <cstdint>
#include "absl/status/statusor.h"
#include "gradcoord/core/descriptor.h"
#include "gradcoord/core/step.h"

namespace gradcoord::trainer {

// A step that has committed.
struct StepRecord {
  int64_t step = 0;  // From 1.
  int world_size = 1;
  uint64_t epoch = 1;
  StepResult result;
};

// A file of JSON lines, one for each step. A line is one write, so several
// processes may hold the same file. The Worker owns it, and only the main thread uses it.
class StepLog {
 public:
  // Appends to what the file holds. A new file appears with its first line, so a run that is
  // refused leaves none. Refuses a regular file that holds something other than JSON lines,
  // unless it is this process's standard output or error.
  static absl::StatusOr<StepLog> Open(const std::string& path);

  // Writes a whole line or, on an error, leaves a regular file as it was. The line then goes with
  // the next, unless another process writes first.
  absl::Status Append(const StepRecord& record);
  bool is_behind() const { return !unwritten_.empty(); }

  // Whether a regular file has anything after this object's last line, or before its first.
  bool HasOtherWriter() { return Size() != end_; }

  // Whether the record's line is near the end of a regular file.
  bool Has(const StepRecord& record);

 private:
  StepLog(std::string path, Descriptor stream)
      : path_(std::move(path)), file_(std::move(stream)), shared_(file_.is_open()) {}

  off_t Size();
  std::string ReadEnd(size_t count);  // Empty if it cannot be read.

  std::string path_;
  Descriptor file_;  // Not open until the file exists.
  bool shared_;      // It is a standard stream, which has other output.
  off_t end_ = 0;    // Where this object's last line ended.
  std::string unwritten_;
  off_t unwritten_at_ = 0;  // The file's size then.
};

}  // namespace gradcoord::trainer
