#include "gradcoord/trainer/step_log.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cmath>
#include <cstring>
#include <filesystem>

#include "absl/strings/str_format.h"
#include "gradcoord/core/text.h"

namespace gradcoord::trainer {
namespace {

// JSON has no NaN or infinity.
std::string JsonNumber(double value) { return std::isfinite(value) ? FormatNumber(value) : "null"; }

std::string JsonLine(const StepRecord& record) {
  const StepResult& result = record.result;
  return absl::StrFormat(
      R"({"step":%d,"loss":%s,"grad_norm":%s,"weight":%s,"world_size":%d,"epoch":%d,)"
      R"("clipped":%s,"skipped":%s})"
      "\n",
      record.step, JsonNumber(result.loss), JsonNumber(result.norm), JsonNumber(result.weight),
      record.world_size, record.epoch, result.clipped ? "true" : "false",
      result.finite ? "false" : "true");
}

absl::Status Unwritable(const std::string& path, int error) {
  const char* cause = error == ENXIO ? "nothing is reading it" : std::strerror(error);
  return absl::InvalidArgumentError("the log file " + Quote(path) + " cannot be written: " + cause);
}

// Zero for anything but a regular file.
off_t SizeOf(const Descriptor& file) {
  struct stat info {};
  return fstat(file.get(), &info) == 0 && S_ISREG(info.st_mode) ? info.st_size : 0;
}

bool EndsMidLine(const std::string& path, off_t size) {
  if (size == 0) return false;
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  char last = 0;
  return file.is_open() && pread(file.get(), &last, 1, size - 1) == 1 && last != '\n';
}

Descriptor OpenToAppend(const std::string& path, int flags) {
  // O_NONBLOCK only while opening, which on a FIFO would wait for a reader.
  Descriptor file(open(path.c_str(), flags | O_WRONLY | O_APPEND | O_CLOEXEC | O_NONBLOCK, 0666));
  if (file.is_open()) fcntl(file.get(), F_SETFL, O_APPEND);
  return file;
}

bool CanCreate(const std::filesystem::path& path) {
  return access(path.has_parent_path() ? path.parent_path().c_str() : ".", W_OK | X_OK) == 0;
}

}  // namespace

absl::StatusOr<StepLog> StepLog::Open(const std::string& path) {
  Descriptor file = OpenToAppend(path, 0);
  if (!file.is_open() && (errno != ENOENT || !CanCreate(path))) return Unwritable(path, errno);
  const bool mid_line = EndsMidLine(path, SizeOf(file));
  return StepLog(path, std::move(file), mid_line);
}

absl::Status StepLog::Append(const StepRecord& record) {
  if (!file_.is_open()) file_ = OpenToAppend(path_, O_CREAT);
  if (!file_.is_open()) return Unwritable(path_, errno);
  const std::string line = (mid_line_ ? "\n" : "") + JsonLine(record);
  for (size_t written = 0; written < line.size();) {
    const ssize_t count = write(file_.get(), &line[written], line.size() - written);
    if (count >= 0) {
      written += count;
    } else if (const int error = errno; error != EINTR) {
      // A disk that fills takes part of the line first.
      const bool torn = written > 0 && ftruncate(file_.get(), SizeOf(file_) - written) != 0;
      mid_line_ = mid_line_ || torn;
      return Unwritable(path_, error);
    }
  }
  mid_line_ = false;
  return absl::OkStatus();
}

}  // namespace gradcoord::trainer
