#include "run/process_tree.h"

#include <dirent.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <fstream>
#include <map>
#include <memory>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#include "gradcoord/core/text.h"

namespace gradcoord::cli {
namespace {

constexpr auto kKillPatience = std::chrono::seconds(10);
constexpr auto kKillInterval = std::chrono::milliseconds(5);

struct Process {
  pid_t pid = 0;
  pid_t parent = 0;
  pid_t group = 0;
  pid_t session = 0;
};

struct CloseDirectory {
  void operator()(DIR* directory) const { closedir(directory); }
};

std::optional<Process> ReadProcess(const std::string& name) {
  const std::optional<int> pid = ParseInt(name);
  if (!pid) return std::nullopt;
  std::string stat;
  std::getline(std::ifstream("/proc/" + name + "/stat"), stat, '\0');
  // The command's name comes in parentheses, and may hold some itself.
  std::istringstream fields(stat.substr(stat.rfind(')') + 1));
  Process process{.pid = *pid};
  char state = 0;
  fields >> state >> process.parent >> process.group >> process.session;
  return fields ? std::optional(process) : std::nullopt;
}

std::vector<Process> Descendants() {
  std::multimap<pid_t, Process> by_parent;
  const std::unique_ptr<DIR, CloseDirectory> proc(opendir("/proc"));
  while (const dirent* entry = proc ? readdir(proc.get()) : nullptr) {
    if (const auto process = ReadProcess(entry->d_name)) {
      by_parent.emplace(process->parent, *process);
    }
  }
  std::vector<Process> found;
  const auto add_children = [&](pid_t parent) {
    while (auto child = by_parent.extract(parent)) found.push_back(child.mapped());
  };
  add_children(getpid());
  for (size_t next = 0; next < found.size();) add_children(found[next++].pid);
  return found;
}

}  // namespace

ProcessTree::ProcessTree() : spared_sessions_{getsid(0)} {
  for (const Process& process : Descendants()) spared_sessions_.insert(process.session);
  prctl(PR_SET_CHILD_SUBREAPER, 1);
}

// Signalling a group also reaches a child that was forked while /proc was being read.
std::set<pid_t> ProcessTree::Groups() const {
  std::set<pid_t> groups;
  for (const Process& process : Descendants()) {
    // A dying process shows group 0, which kill() takes to mean the caller's.
    if (process.group > 1 && !spared_sessions_.contains(process.session)) {
      groups.insert(process.group);
    }
  }
  return groups;
}

void ProcessTree::Signal(int number) const {
  for (const pid_t group : Groups()) killpg(group, number);
}

void ProcessTree::Kill() const {
  const auto deadline = std::chrono::steady_clock::now() + kKillPatience;
  // One reading of /proc can miss a process whose parent exits meanwhile, so it takes two.
  for (int empty = 0; empty < 2 && std::chrono::steady_clock::now() < deadline;) {
    const std::set<pid_t> groups = Groups();
    empty = groups.empty() ? empty + 1 : 0;
    for (const pid_t group : groups) killpg(group, SIGKILL);
    if (!groups.empty()) std::this_thread::sleep_for(kKillInterval);
    while (waitpid(-1, nullptr, WNOHANG) > 0) {
    }
  }
}

}  // namespace gradcoord::cli
