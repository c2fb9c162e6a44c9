#include "report/step_log.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string_view>

#include "absl/strings/str_format.h"
#include "gradcoord/core/text.h"

namespace gradcoord::trainer {
namespace {

constexpr off_t kFirstLineBytes = 1 << 20;
constexpr off_t kRecentBytes = 1 << 16;
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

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

bool StartsAsLog(std::string_view text) {
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  const size_t start = text.find_first_not_of(" \t\r\n");
  if (start == std::string_view::npos) return true;
  const std::string_view line = text.substr(start, text.find('\n', start) - start);
  // A power cut can leave only part of this log's own first line.
  return line.starts_with(R"({"step":)") || (line.front() == '{' && nlohmann::json::accept(line));
}

// Refuses a file that more lines would spoil. Returns whether its last line is unfinished.
absl::StatusOr<bool> Inspect(const std::string& path, off_t size) {
  if (size == 0) return false;
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string head(std::min(size, kFirstLineBytes), '\0');
  char last = '\n';
  if (!file.is_open() || pread(file.get(), head.data(), head.size(), 0) < 0 ||
      pread(file.get(), &last, 1, size - 1) < 0) {
    const char* cause = std::strerror(errno);
    return absl::InvalidArgumentError("the log file " + Quote(path) + " cannot be read: " + cause);
  }
  if (!StartsAsLog(head)) {
    return absl::InvalidArgumentError(
        "the log file " + Quote(path) +
        " holds something else: its first line is not a JSON object. Give another --log");
  }
  return last != '\n';
}

// Up to `count` bytes that end at `size`. None if they cannot be read.
std::string ReadEnd(const std::string& path, off_t size, off_t count) {
  if (size == 0) return "";
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  std::string text(std::min(size, count), '\0');
  const ssize_t got = pread(file.get(), text.data(), text.size(), size - std::ssize(text));
  text.resize(std::max<ssize_t>(got, 0));
  return text;
}

// Opened again, a regular file would have a second offset, and the two would write over each
// other. A socket cannot be opened again at all.
Descriptor ShareStandardStream(const std::string& path) {
  struct stat log {};
  if (stat(path.c_str(), &log) != 0 || !(S_ISREG(log.st_mode) || S_ISSOCK(log.st_mode))) {
    return Descriptor(-1);
  }
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) {
    struct stat info {};
    if (fstat(stream, &info) == 0 && info.st_dev == log.st_dev && info.st_ino == log.st_ino) {
      return Descriptor(fcntl(stream, F_DUPFD_CLOEXEC, 0));
    }
  }
  return Descriptor(-1);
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
  if (Descriptor shared = ShareStandardStream(path); shared.is_open()) {
    StepLog log(path, std::move(shared));
    log.shared_ = true;
    return log;
  }
  Descriptor file = OpenToAppend(path, 0);
  if (!file.is_open() && (errno != ENOENT || !CanCreate(path))) return Unwritable(path, errno);
  if (std::error_code error; !file.is_open() && std::filesystem::is_symlink(path, error)) {
    return absl::InvalidArgumentError("the log file " + Quote(path) +
                                      " is a symbolic link to a file that does not exist");
  }
  StepLog log(path, std::move(file));
  log.end_ = log.Size();
  const absl::StatusOr<bool> mid_line = Inspect(path, log.end_);
  if (!mid_line.ok()) return mid_line.status();
  log.mid_line_ = *mid_line;
  return log;
}

off_t StepLog::Size() {
  if (!file_.is_open()) file_ = OpenToAppend(path_, 0);  // Another process may have made it.
  return shared_ ? 0 : SizeOf(file_);
}

bool StepLog::HasOtherWriter() { return Size() != end_; }

bool StepLog::Has(const StepRecord& record) {
  return ReadEnd(path_, Size(), kRecentBytes).find(JsonLine(record)) != std::string::npos;
}

absl::Status StepLog::Append(const StepRecord& record) {
  if (!file_.is_open()) file_ = OpenToAppend(path_, O_CREAT);
  if (!file_.is_open()) return Unwritable(path_, errno);
  if (const off_t size = Size(); size != end_) {
    end_ = size;
    const std::string last = ReadEnd(path_, size, 1);
    mid_line_ = !last.empty() && last != "\n";
  }
  const std::string line = (mid_line_ ? "\n" : "") + JsonLine(record);
  for (size_t written = 0; written < line.size();) {
    const ssize_t count = write(file_.get(), &line[written], line.size() - written);
    if (count >= 0) {
      written += count;
    } else if (const int error = errno; error != EINTR) {
      // A disk that fills takes part of the line first. It stays if another's lines follow it.
      const off_t end = lseek(file_.get(), 0, SEEK_CUR);
      const bool torn =
          written > 0 && (end != SizeOf(file_) || ftruncate(file_.get(), end - written) != 0);
      mid_line_ = mid_line_ || torn;
      lseek(file_.get(), 0, SEEK_END);  // A shared stream would go on after a hole.
      return Unwritable(path_, error);
    }
  }
  if (Size() > 0) end_ += std::ssize(line);
  mid_line_ = false;
  return absl::OkStatus();
}

}  // namespace gradcoord::trainer
