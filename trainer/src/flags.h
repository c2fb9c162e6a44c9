#pragma once

#include <chrono>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "gradcoord/core/limits.h"
#include "gradcoord/kernels/tensor_view.h"
#include "settings.h"

namespace gradcoord::trainer {

// What the command line asks for, once it is checked. Main owns it, and it never changes.
struct Flags {
  std::string data;
  std::optional<std::string> log;
  std::optional<std::string> checkpoint;
  std::optional<std::string> address;
  std::chrono::milliseconds timeout = std::chrono::seconds(20);
  DeviceType device = DeviceType::kCpu;
  Settings settings;
  bool elastic = false;
  int min_workers = 1;
  int max_workers = limits::kWorldSize;
  int multiple_of = 1;
};

// Nothing if the command line asked for the help or the version, which has then been printed.
absl::StatusOr<std::optional<Flags>> ParseFlags(int argc, const char* const* argv);

}  // namespace gradcoord::trainer
