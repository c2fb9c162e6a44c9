#include "gradcoord/server/log.h"

#include <spdlog/spdlog.h>

namespace gradcoord::server {

void Log(bool warning, const std::string& text) {
  spdlog::default_logger_raw()->log(warning ? spdlog::level::warn : spdlog::level::info,
                                    spdlog::string_view_t(text));
}

}  // namespace gradcoord::server
