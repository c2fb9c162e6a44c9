#include "logging.h"

#include <fcntl.h>
#include <spdlog/async.h>
#include <spdlog/details/null_mutex.h>
#include <spdlog/sinks/base_sink.h>
#include <spdlog/spdlog.h>

#include <array>
#include <chrono>
#include <memory>
#include <thread>
#include <utility>

#include "gradcoord/core/files.h"
#include "gradcoord/core/text.h"
#include "messages.h"

namespace gradcoord::cli {
namespace {

constexpr size_t kQueuedLines = 4096;
constexpr size_t kBriefBytes = 160;
constexpr auto kMark = spdlog::level::off;  // Of a line that is queued and never written.

// In the order of LogLevel.
constexpr std::array kLevels = {spdlog::level::info, spdlog::level::warn, spdlog::level::off};

// Never destroyed, because that waits for its thread, which may be blocked in a write.
const std::shared_ptr<spdlog::details::thread_pool>& Queue() {
  static const auto& queue =
      *new std::shared_ptr(std::make_shared<spdlog::details::thread_pool>(kQueuedLines, 1));
  return queue;
}

// Only the queue's thread calls it.
class Sink : public spdlog::sinks::base_sink<spdlog::details::null_mutex> {
 public:
  Sink(LogLevel level, LogFormat format) : brief_(level != LogLevel::kInfo), format_(format) {}

 private:
  void sink_it_(const spdlog::details::log_msg& message) override {
    const size_t known = std::exchange(dropped_, Queue()->overrun_counter());
    if (const auto count = static_cast<int64_t>(dropped_ - known); count > 0) {
      Write(MessageLine("warning", "dropped " + FormatCount(count, "line") +
                                       " of a log that was read too slowly"));
    }
    if (message.level != kMark) Write(Line(message));
  }
  void flush_() override {}

  // Not through stdio, whose lock a blocked writer would hold against the process's exit.
  void Write(const std::string& line) const { WriteAll(output_, std::as_bytes(std::span(line))); }

  std::string Line(const spdlog::details::log_msg& message) {
    const std::string text(message.payload.data(), message.payload.size());
    if (format_ == LogFormat::kJson) {
      const char* const level = message.level == spdlog::level::info ? "info" : "warning";
      return MessageLine(level, text, message.time);
    }
    if (format_ == LogFormat::kBesideWorkers) {
      return LineStart() + ("coordinator: " + (brief_ ? Printable(text, kBriefBytes) : text)) +
             "\n";
    }
    spdlog::memory_buf_t line;
    formatter_->format(message, line);
    return {line.data(), line.size()};
  }

  const Descriptor output_{fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 0)};
  const bool brief_;
  const LogFormat format_;
  size_t dropped_ = 0;
};

}  // namespace

void SetUpLogging(LogLevel level, LogFormat format) {
  if (format == LogFormat::kJson) UseJsonLines();
  auto logger = std::make_shared<spdlog::async_logger>(
      "gradcoord", std::make_shared<Sink>(level, format), Queue(),
      spdlog::async_overflow_policy::overrun_oldest);
  logger->set_level(kLevels[static_cast<size_t>(level)]);
  logger->set_pattern("%Y-%m-%d %H:%M:%S.%e %l %v");
  spdlog::set_default_logger(std::move(logger));
}

void DrainLog() {
  // The thread takes the mark only once it has written all the lines before it. A flush would do,
  // but in spdlog 1.14 it waits for the thread, and so for the reader.
  spdlog::default_logger_raw()->log(kMark, spdlog::string_view_t(""));
  for (int waited_ms = 0; Queue()->queue_size() > 0 && waited_ms < 1000; ++waited_ms) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

}  // namespace gradcoord::cli
