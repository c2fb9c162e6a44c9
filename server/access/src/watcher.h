#pragma once

#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/synchronization/notification.h"
#include "gradcoord/access/gate.h"
#include "gradcoord/credentials/file.h"

namespace gradcoord::access {

// Loads sets of files, and again on its own thread when they change. It compares their text, so it
// does not matter whether a file is rewritten, renamed over, or reached by a link that moved. The
// Gate owns it, and calls it only while it opens. After Start, the callbacks run on that thread of
// its own.
class Watcher {
 public:
  struct Path {
    std::string what;
    std::string path;
  };
  // Takes the files into use, or says why not and changes nothing.
  using Load = std::function<absl::Status(const std::vector<credentials::File>&)>;

  explicit Watcher(Gate::Log log) : log_(std::move(log)) {}
  ~Watcher() { stop_.Notify(); }

  // Loads them now. `kept` is what stays in use after a bad change ("tokens"). Before Start.
  absl::Status Add(std::vector<Path> paths, std::string kept, Load load);

  // `also` is called after each look at the files.
  void Start(std::function<void()> also);

 private:
  struct Set {
    std::vector<Path> paths;
    std::string kept;
    Load load;
    std::vector<credentials::File> loaded;
    absl::StatusOr<std::vector<credentials::File>> seen;  // At the last look.
    std::string complaint;                                // The last one logged.
  };

  void Look(Set& set) const;

  Gate::Log log_;
  std::vector<Set> sets_;
  absl::Notification stop_;
  std::jthread thread_;  // Last, so that it is joined first.
};

}  // namespace gradcoord::access
