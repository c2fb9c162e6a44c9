#pragma once

#include <algorithm>
#include <chrono>
#include <string>
#include <vector>

#include "gradcoord/access/gate.h"
#include "gradcoord/core/time.h"
#include "gradcoord/kernels/threads.h"
#include "gradcoord/server/config.h"
#include "gradcoord/server/kubernetes_store.h"
#include "gradcoord/server/server.h"

// What the command line asks for, once it is checked.
namespace gradcoord::cli {

inline constexpr const char* kDefaultAddress = "127.0.0.1:7411";
inline constexpr int kMaxLocalWorkers = 1024;
inline constexpr size_t kMaxThreads = 64;

enum class LogLevel { kInfo, kWarn, kOff };
enum class LogFormat {
  kText,           // Whole messages, with the date and time.
  kJson,           // The same, as an object a line.
  kBesideWorkers,  // For `run`: cut short unless more was asked for, since workers get them whole.
};

struct CoordinatorOptions {
  std::string listen = kDefaultAddress;
  LogLevel log_level = LogLevel::kInfo;
  LogFormat log_format = LogFormat::kText;
  server::Config config;
  std::string http;  // Empty for none.
  std::vector<std::string> http_names;
  // The cores that this process may use, up to the number that the server's lock leaves work for.
  int threads = std::min(kernels::ThreadShare(1, 1), 8);

  std::string state_dir;  // At most one of these two stores.
  server::KubernetesStoreOptions kubernetes;
  std::string advertise;
  Time lease_duration = server::ServerOptions().lease_duration;

  access::Options access;
  bool allow_unauthenticated = false;
};

struct RunOptions {
  CoordinatorOptions coordinator{"127.0.0.1:0", LogLevel::kWarn, LogFormat::kBesideWorkers};
  int workers = 0;
  int max_failures = 0;                       // Workers that may fail without stopping the rest.
  std::string job;                            // Empty for a new name.
  Time stop_after = std::chrono::seconds(3);  // From the first failure to SIGTERM.
  Time kill_after = std::chrono::seconds(5);  // From a request to stop to SIGKILL.
  std::vector<std::string> command;
};

struct StatusOptions {
  std::string address = kDefaultAddress;  // Or several, with commas between them.
  std::string job;                        // Empty for every job.
  bool json = false;
  bool stacks = false;
  Time timeout = std::chrono::seconds(5);
};

struct DrainOptions {
  std::string address = kDefaultAddress;
  std::string job;
  int rank = 0;  // Unless there is a host.
  std::string host;
  bool undo = false;
  Time wait{};  // For the workers to be out.
  Time timeout = std::chrono::seconds(10);
};

int Serve(const CoordinatorOptions& options);
int Run(RunOptions options);
int ShowStatus(const StatusOptions& options);
int Drain(const DrainOptions& options);

}  // namespace gradcoord::cli
