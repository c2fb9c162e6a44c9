#include "logging.h"

#include <spdlog/sinks/base_sink.h>
#include <spdlog/spdlog.h>

#include <array>
#include <memory>
#include <mutex>
#include <string>

#include "gradcoord/core/text.h"
#include "log_queue.h"
#include "messages.h"

namespace gradcoord::cli {
namespace {

constexpr size_t kBriefBytes = 160;

// In the order of LogLevel.
constexpr std::array kLevels = {spdlog::level::info, spdlog::level::warn, spdlog::level::off};

class QueueSink : public spdlog::sinks::base_sink<std::mutex> {
 public:
  QueueSink(LogLevel level, LogStyle style) : brief_(level != LogLevel::kInfo), style_(style) {}

 private:
  void sink_it_(const spdlog::details::log_msg& message) override { QueueLogLine(Line(message)); }
  void flush_() override {}

  std::string Line(const spdlog::details::log_msg& message) {
    const std::string text(message.payload.data(), message.payload.size());
    if (style_ == LogStyle::kJson) {
      return MessageLine(message.level == spdlog::level::info ? "info" : "warning", text);
    }
    if (style_ == LogStyle::kBesideWorkers) {
      return LineStart() + ("coordinator: " + (brief_ ? Printable(text, kBriefBytes) : text)) +
             "\n";
    }
    spdlog::memory_buf_t line;
    formatter_->format(message, line);
    return {line.data(), line.size()};
  }

  const bool brief_;
  const LogStyle style_;
};

}  // namespace

void SetUpLogging(LogLevel level, LogStyle style) {
  if (style == LogStyle::kJson) UseJsonLines();
  auto logger =
      std::make_shared<spdlog::logger>("gradcoord", std::make_shared<QueueSink>(level, style));
  logger->set_level(kLevels[static_cast<size_t>(level)]);
  logger->set_pattern("%Y-%m-%d %H:%M:%S.%e %l %v");
  spdlog::set_default_logger(std::move(logger));
}

void Log(bool warning, const std::string& text) {
  spdlog::default_logger_raw()->log(warning ? spdlog::level::warn : spdlog::level::info,
                                    spdlog::string_view_t(text));
}

}  // namespace gradcoord::cli
