#pragma once

#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "gradcoord/core/descriptor.h"
#include "gradcoord/trainer/step_record.h"

namespace gradcoord::trainer {

// A file of JSON lines, one for each step. Nothing is buffered.
class StepLog {
 public:
  // Appends to what the file holds. A new file appears with its first line, so a run that is
  // refused leaves none. Refuses a regular file that holds something other than JSON lines,
  // unless it is this process's standard output or error.
  static absl::StatusOr<StepLog> Open(const std::string& path);

  // Writes a whole line or, on an error, leaves a regular file as it was.
  absl::Status Append(const StepRecord& record);

 private:
  StepLog(std::string path, Descriptor file, bool mid_line)
      : path_(std::move(path)), file_(std::move(file)), mid_line_(mid_line) {}

  std::string path_;
  Descriptor file_;  // Not open until the file exists.
  bool mid_line_;    // What was there before has no final newline.
};

}  // namespace gradcoord::trainer
