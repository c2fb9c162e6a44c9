#include "logging.h"

#include <spdlog/pattern_formatter.h>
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

class BriefMessage : public spdlog::custom_flag_formatter {
 public:
  void format(const spdlog::details::log_msg& message, const std::tm& /*time*/,
              spdlog::memory_buf_t& out) override {
    const std::string text =
        Printable({message.payload.data(), message.payload.size()}, kBriefBytes);
    out.append(text.data(), text.data() + text.size());
  }

  std::unique_ptr<custom_flag_formatter> clone() const override {
    return std::make_unique<BriefMessage>();
  }
};

class JsonFormatter : public spdlog::formatter {
 public:
  void format(const spdlog::details::log_msg& message, spdlog::memory_buf_t& out) override {
    const std::string line = MessageLine(message.level == spdlog::level::info ? "info" : "warning",
                                         {message.payload.data(), message.payload.size()});
    out.append(line.data(), line.data() + line.size());
  }

  std::unique_ptr<formatter> clone() const override { return std::make_unique<JsonFormatter>(); }
};

class QueueSink : public spdlog::sinks::base_sink<std::mutex> {
 protected:
  void sink_it_(const spdlog::details::log_msg& message) override {
    spdlog::memory_buf_t line;
    formatter_->format(message, line);
    QueueLogLine({line.data(), line.size()});
  }

  void flush_() override {}
};

}  // namespace

void SetUpLogging(LogLevel level, LogStyle style) {
  auto logger = std::make_shared<spdlog::logger>("gradcoord", std::make_shared<QueueSink>());
  logger->set_level(kLevels[static_cast<size_t>(level)]);
  if (style == LogStyle::kService) {
    logger->set_pattern("%Y-%m-%d %H:%M:%S.%e %l %v");
  } else if (style == LogStyle::kJson) {
    UseJsonLines();
    logger->set_formatter(std::make_unique<JsonFormatter>());
  } else {
    auto formatter = std::make_unique<spdlog::pattern_formatter>();
    formatter->add_flag<BriefMessage>('*').set_pattern(
        LineStart() + std::string{level < LogLevel::kWarn ? "coordinator: %v" : "coordinator: %*"});
    logger->set_formatter(std::move(formatter));
  }
  spdlog::set_default_logger(std::move(logger));
}

void Log(bool warning, const std::string& text) {
  spdlog::default_logger_raw()->log(warning ? spdlog::level::warn : spdlog::level::info,
                                    spdlog::string_view_t(text));
}

}  // namespace gradcoord::cli
