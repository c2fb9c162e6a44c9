#pragma once

#include <gtest/gtest.h>

#include <filesystem>
#include <functional>
#include <initializer_list>
#include <string>
#include <vector>

#include "gradcoord/server/server.h"
#include "gradcoord/worker/job.h"

namespace gradcoord::test {

// A real coordinator on a free loopback port, with a thread for each rank.
class Cluster {
 public:
  Cluster();

  const std::string& address() const { return server_->address(); }

  // Each call is a new job.
  JobOptions NewJob(int world_size);
  void Run(int world_size, const std::function<void(Job&)>& body);
  static void Run(const JobOptions& job, const std::function<void(Job&)>& body);

 private:
  std::unique_ptr<server::Server> server_;
  int jobs_ = 0;
};

// A folder that goes away with the test.
class TemporaryFolder {
 public:
  TemporaryFolder();
  ~TemporaryFolder();

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(const std::string& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

testing::AssertionResult IsOk(const absl::Status& status);

// Whether `status` is an error of that kind, whose message has each of the `facts`.
testing::AssertionResult Fails(const absl::Status& status, ErrorKind kind,
                               std::initializer_list<std::string> facts);

std::vector<int> Blamed(const absl::Status& status);

// The value, or the end of the test program: ranks on other threads could not go on without it.
void DieUnlessOk(const absl::Status& status);
template <typename T>
T Must(absl::StatusOr<T> result) {
  DieUnlessOk(result.status());
  return *std::move(result);
}

}  // namespace gradcoord::test
