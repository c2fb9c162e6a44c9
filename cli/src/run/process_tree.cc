#include "run/process_tree.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "gradcoord/core/files.h"
#include "gradcoord/core/text.h"

namespace gradcoord::cli {
namespace {

constexpr auto kKillPatience = std::chrono::seconds(10);
constexpr auto kKillInterval = std::chrono::milliseconds(5);

// 0 if the process has gone.
pid_t ParentOf(const std::filesystem::path& process) {
  std::string stat;
  std::getline(std::ifstream(process / "stat"), stat, '\0');
  // The command's name comes in parentheses, and may hold some itself.
  char state = 0;
  pid_t parent = 0;
  std::istringstream(stat.substr(stat.rfind(')') + 1)) >> state >> parent;
  return parent;
}

// This process, and all that descend from it.
std::vector<pid_t> Family() {
  std::multimap<pid_t, pid_t> children;
  for (const std::filesystem::path& process : ListFolder("/proc", "[0-9]*")) {
    children.emplace(ParentOf(process), ParseInt(process.filename().string()).value_or(0));
  }
  std::vector<pid_t> found = {getpid()};
  for (size_t next = 0; next < found.size(); ++next) {
    while (auto child = children.extract(found[next])) found.push_back(child.mapped());
  }
  return found;
}

}  // namespace

ProcessTree::ProcessTree() {
  for (const pid_t pid : Family()) Spare(getsid(pid));
  prctl(PR_SET_CHILD_SUBREAPER, 1);
}

// Signalling a group also reaches a child that was forked while /proc was being read.
bool ProcessTree::Signal(int number) const {
  std::set<pid_t> groups;
  for (const pid_t pid : Family()) {
    // The session comes first: once a process has left a spared one, its group is its own too.
    const pid_t session = getsid(pid);
    const pid_t group = getpgid(pid);
    // A process that has gone gives -1 or 0, which kill() would take to mean other processes.
    if (session > 0 && group > 1 && !spared_sessions_.contains(session)) groups.insert(group);
  }
  for (const pid_t group : groups) killpg(group, number);
  return !groups.empty();
}

void ProcessTree::Kill() const {
  const auto deadline = std::chrono::steady_clock::now() + kKillPatience;
  // One reading of /proc can miss a process whose parent exits meanwhile, so it takes two.
  for (int empty = 0; empty < 2 && std::chrono::steady_clock::now() < deadline;) {
    empty = Signal(SIGKILL) ? 0 : empty + 1;
    if (empty == 0) std::this_thread::sleep_for(kKillInterval);
    while (waitpid(-1, nullptr, WNOHANG) > 0) {
    }
  }
}

}  // namespace gradcoord::cli
