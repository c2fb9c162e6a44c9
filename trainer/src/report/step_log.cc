#include "report/step_log.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <string_view>

#include "absl/strings/str_format.h"
#include "gradcoord/core/files.h"
#include "gradcoord/core/text.h"

namespace gradcoord::trainer {
namespace {

constexpr size_t kFirstLineBytes = 1 << 20;
constexpr size_t kRecentBytes = 1 << 16;
constexpr size_t kUnwrittenBytes = 1 << 24;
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

absl::Status Refuse(const std::string& path, const std::string& problem) {
  return absl::InvalidArgumentError("the log file " + Quote(path) + " " + problem);
}

absl::Status Unwritable(const std::string& path) {
  const std::string cause = errno == ENXIO ? "nothing is reading it" : LastError().message();
  return Refuse(path, "cannot be written: " + cause);
}

// Zero for anything but a regular file.
off_t SizeOf(const Descriptor& file) {
  struct stat info {};
  return fstat(file.get(), &info) == 0 && S_ISREG(info.st_mode) ? info.st_size : 0;
}

bool StartsAsLog(std::string_view text) {
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  text = Trim(text);
  if (text.empty()) return true;
  const std::string_view line = text.substr(0, text.find('\n'));
  // A power cut can leave only part of this log's own first line.
  return line.starts_with(R"({"step":)") || (line.front() == '{' && nlohmann::json::accept(line));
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
  Descriptor file = OpenFile(path, flags | O_WRONLY | O_APPEND);
  if (file.is_open()) fcntl(file.get(), F_SETFL, O_APPEND);  // Writes wait for a pipe's reader.
  return file;
}

}  // namespace

absl::StatusOr<StepLog> StepLog::Open(const std::string& path) {
  StepLog log(path, ShareStandardStream(path));
  if (log.shared_) return log;
  log.file_ = OpenToAppend(path, 0);
  if (!log.file_.is_open()) {
    const bool missing = errno == ENOENT;
    if (!missing || access((std::filesystem::path(path).parent_path() / ".").c_str(), W_OK) != 0) {
      return Unwritable(path);
    }
    if (std::error_code error; std::filesystem::is_symlink(path, error)) {
      return Refuse(path, "is a symbolic link to a file that does not exist");
    }
  }
  if (log.Size() == 0) return log;
  InputFile file(path);
  const std::string head = file.Read(kFirstLineBytes);
  if (file.error()) return Refuse(path, "cannot be read: " + file.error().message());
  if (StartsAsLog(head)) return log;
  return Refuse(path,
                "holds something else: its first line is not a JSON object. Give another --log");
}

off_t StepLog::Size() {
  if (!file_.is_open()) file_ = OpenToAppend(path_, 0);  // Another process may have made it.
  return shared_ ? 0 : SizeOf(file_);
}

std::string StepLog::ReadEnd(size_t count) {
  const size_t size = Size();
  return size == 0 ? "" : InputFile(path_).Read(count, size - std::min(size, count));
}

bool StepLog::Has(const StepRecord& record) {
  return ReadEnd(kRecentBytes).find(JsonLine(record)) != std::string::npos;
}

absl::Status StepLog::Append(const StepRecord& record) {
  if (!file_.is_open()) file_ = OpenToAppend(path_, O_CREAT);
  if (!file_.is_open()) return Unwritable(path_);
  if (Size() != unwritten_at_ || unwritten_.size() > kUnwrittenBytes) unwritten_.clear();
  std::string line = unwritten_ += JsonLine(record);
  if (HasOtherWriter()) {
    end_ = Size();
    if (const std::string last = ReadEnd(1); !last.empty() && last != "\n") line = "\n" + line;
  }
  const size_t written = WriteAll(file_, std::as_bytes(std::span(line)));
  if (written == line.size()) {
    if (Size() > 0) end_ += std::ssize(line);
    unwritten_.clear();
    return absl::OkStatus();
  }
  const bool is_final = errno == EFBIG;
  absl::Status failure = Unwritable(path_);
  // A disk that fills takes part of the line first. It stays if another's lines follow it.
  const off_t end = lseek(file_.get(), 0, SEEK_CUR);
  if (written > 0 && end == SizeOf(file_) && ftruncate(file_.get(), end - written) == 0) {
    lseek(file_.get(), 0, SEEK_END);  // A shared stream would go on after a hole.
  }
  end_ = 0;  // So that the next line looks at what is there.
  unwritten_at_ = Size();
  if (is_final || unwritten_at_ == 0) unwritten_.clear();  // It is no file, or never took a line.
  return failure;
}

}  // namespace gradcoord::trainer
