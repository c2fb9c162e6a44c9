#include "run/program.h"

#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <vector>

#include "absl/strings/str_split.h"
#include "gradcoord/core/text.h"
#include "messages.h"

namespace gradcoord::cli {
namespace {

namespace fs = std::filesystem;

constexpr int kExitNotRunnable = 126;
constexpr int kExitNotFound = 127;

std::string Cause(const std::string& name, const std::string& path, int error) {
  std::error_code ignored;
  if (path.empty()) {
    const bool here = fs::is_regular_file(name, ignored);
    return "it is neither on PATH nor beside gradcoord" +
           (here ? "; for the file in this directory, write " + Quote("./" + name) : "");
  }
  if (fs::is_directory(path, ignored)) return "it is a directory";
  if (error == ENOEXEC) return "it is not a program for this machine, nor a script with a #! line";
  if (error == ENOENT && fs::exists(path, ignored)) {
    return "its interpreter does not exist; check its #! line, and that line's ending";
  }
  return std::generic_category().message(error);
}

}  // namespace

std::string FindProgram(const std::string& name) {
  if (name.find('/') != std::string::npos) return name;
  const char* const search = std::getenv("PATH");
  std::vector<std::string> folders =
      absl::StrSplit(search != nullptr ? search : "/usr/bin:/bin", ':');
  std::error_code error;
  const fs::path self = fs::read_symlink("/proc/self/exe", error);
  if (!error) folders.push_back(self.parent_path());

  // A file that may not be run explains more than "not found" does.
  std::string denied;
  for (const std::string& folder : folders) {
    std::string path = (folder.empty() ? "." : folder) + "/" + name;
    if (!fs::is_regular_file(path, error)) continue;
    if (access(path.c_str(), X_OK) == 0) return path;
    if (denied.empty()) denied = path;
  }
  return denied;
}

int FailToStart(const std::string& name, const std::string& path, int error) {
  Say("cannot start " + Quote(path.empty() ? name : path) + ": " + Cause(name, path, error));
  return error == ENOENT ? kExitNotFound : kExitNotRunnable;
}

}  // namespace gradcoord::cli
