#include "worker/cluster.h"

#include <cstdlib>
#include <iostream>
#include <thread>

#include "gradcoord/core/check.h"

namespace gradcoord::test {

Cluster::Cluster() : server_(Must(server::Server::Start("127.0.0.1:0"))) {}

JobOptions Cluster::NewJob(int world_size) {
  return {.address = address(), .job = "job" + std::to_string(++jobs_), .world_size = world_size};
}

void Cluster::Run(int world_size, const std::function<void(Job&)>& body) {
  Run(NewJob(world_size), body);
}

void Cluster::Run(const JobOptions& job, const std::function<void(Job&)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(job.world_size);
  for (int rank = 0; rank < job.world_size; ++rank) {
    threads.emplace_back([&, rank] {
      JobOptions options = job;
      options.rank = rank;
      Job member = Must(Connect(options));
      body(member);
    });
  }
}

TemporaryFolder::TemporaryFolder() {
  std::string pattern = testing::TempDir() + "gradcoord-XXXXXX";
  GRADCOORD_CHECK(mkdtemp(pattern.data()) != nullptr);
  path_ = pattern;
}

TemporaryFolder::~TemporaryFolder() { std::filesystem::remove_all(path_); }

testing::AssertionResult IsOk(const absl::Status& status) {
  return status.ok() ? testing::AssertionSuccess()
                     : testing::AssertionFailure() << Describe(status);
}

testing::AssertionResult Fails(const absl::Status& status, ErrorKind kind,
                               std::initializer_list<std::string> facts) {
  const std::optional<Error> error = ErrorOf(status);
  if (!error || error->kind != kind) {
    return testing::AssertionFailure() << "not " << ErrorKindName(kind) << ": " << Describe(status);
  }
  for (const std::string& fact : facts) {
    if (error->message.find(fact) == std::string::npos) {
      return testing::AssertionFailure() << "no \"" << fact << "\" in: " << error->message;
    }
  }
  return testing::AssertionSuccess();
}

std::vector<int> Blamed(const absl::Status& status) {
  return ErrorOf(status).value_or(Error()).ranks;
}

void DieUnlessOk(const absl::Status& status) {
  if (status.ok()) return;
  std::cerr << "unexpected " << Describe(status) << '\n';
  std::abort();
}

}  // namespace gradcoord::test
