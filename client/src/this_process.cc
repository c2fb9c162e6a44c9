#include "this_process.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "gradcoord/client/options.h"
#include "gradcoord/core/text.h"
#include "gradcoord/proto/hosts.h"

namespace gradcoord::client {
namespace {

// The kernel's files have no size, so this reads to the end.
std::string Contents(const char* path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

bool IsPod() {
  return !Variable("KUBERNETES_SERVICE_HOST").empty() || !Variable("JOB_COMPLETION_INDEX").empty();
}

Time Read(clockid_t clock) {
  timespec now{};
  clock_gettime(clock, &now);
  return std::chrono::seconds(now.tv_sec) + Time(now.tv_nsec / 1000);
}

// The kernel's start of a process is that of a shell which has since become this program. The time
// worked before this library was loaded, as in importing torch, is nearly all the program's.
constexpr std::chrono::milliseconds kShellsWork{50};
const Time kProgramStart =
    Read(CLOCK_BOOTTIME) - std::max<Time>(Read(CLOCK_THREAD_CPUTIME_ID) - kShellsWork, {});

}  // namespace

std::vector<std::string> CommandLine() {
  std::vector<std::string> words = absl::StrSplit(Contents("/proc/self/cmdline"), '\0');
  if (words.size() > 1) words.pop_back();  // The last word ends in a zero too.
  std::error_code error;
  const std::filesystem::path program = std::filesystem::read_symlink("/proc/self/exe", error);
  if (!error) words.front() = program;
  return words;
}

// A user may have another number on each host.
std::string UserName() {
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 4096> buffer{};
  getpwuid_r(getuid(), &entry, buffer.data(), buffer.size(), &found);
  return found == nullptr ? std::to_string(getuid()) : found->pw_name;
}

// The first domain that a pod searches is NAMESPACE.svc.CLUSTER, even with no service account.
std::string KubernetesNamespace() {
  std::istringstream words(IsPod() ? Contents("/etc/resolv.conf") : "");
  for (std::string word; words >> word;) {
    if (const size_t end = word.find(".svc."); end != std::string::npos) return word.substr(0, end);
  }
  return "";
}

// A pod's host name is its workload's, and then an index or five random characters.
std::string KubernetesWorkload() {
  if (!IsPod()) return "";
  std::string host = Variable("HOSTNAME");
  if (host.empty()) host = proto::DescribeProcess().host();
  const size_t dash = host.rfind('-');
  if (dash == std::string::npos) return "";
  const std::string own = host.substr(dash + 1);
  return own.size() == 5 || ParseInt(own) ? host.substr(0, dash) : host;
}

Time ProcessAge() {
  // The start is the twentieth field after the program's name, in whole ticks since boot.
  constexpr size_t kStartField = 19;
  const std::string status = Contents("/proc/self/stat");
  const std::vector<std::string> fields =
      absl::StrSplit(status.substr(status.rfind(')') + 1), ' ', absl::SkipEmpty());
  int64_t ticks = 0;
  if (fields.size() <= kStartField || !absl::SimpleAtoi(fields[kStartField], &ticks)) return {};
  const Time start = Time(std::chrono::seconds(ticks + 1)) / sysconf(_SC_CLK_TCK);
  return std::max(Read(CLOCK_BOOTTIME) - std::max(start, kProgramStart), Time());
}

}  // namespace gradcoord::client
