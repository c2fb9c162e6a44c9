#pragma once

#include <gtest/gtest.h>

#include <chrono>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "gradcoord/client/session.h"
#include "gradcoord/core/shard.h"
#include "gradcoord/core/step.h"
#include "gradcoord/server/coordinator.h"
#include "server/answer.h"

// A real coordinator and real sessions on virtual time. Messages arrive at once.
namespace gradcoord::test {

using std::chrono::milliseconds;
using std::chrono::minutes;
using std::chrono::seconds;

class Cluster;

// Calls return at once; `answer` is empty for as long as the call would block.
class Worker {
 public:
  Worker(Cluster& cluster, const v1::Join& identity, Time timeout);

  void Join(std::optional<uint64_t> progress = {});
  void Call(v1::Contribution contribution, const std::string& group = "",
            client::ShardSumSource shard_sums = nullptr);
  void Open(const std::string& group, const std::vector<int>& ranks);
  void Declare(std::vector<Shard> shards);
  // Measures one gradient for each shard last declared. An empty one is missing.
  void Step(const std::vector<std::vector<double>>& gradients, const StepSettings& settings = {});
  // Finishes a step with no gradients and a loss of 1, as `edit` leaves it.
  void Finish(const std::function<void(v1::Step&)>& edit = nullptr);
  void SetKey(const std::string& key, const std::string& value);
  void GetKey(const std::string& key, Time timeout = minutes(1));
  void Leave(std::optional<v1::Failure> failure = {});

  // Sends what the session never would, and returns the coordinator's replies.
  std::vector<v1::CoordinatorMessage> Inject(const v1::WorkerMessage& message);
  void BreakStream();  // Both ends notice.
  void Kill();

  const std::deque<server::Message>& inbox() const { return inbox_; }
  bool waiting() const { return !answer.has_value(); }
  bool ok() const { return answer && !answer->error; }
  std::vector<double> values() const;
  const v1::StepResult& step() const { return answer.value().result.step(); }
  uint64_t epoch() const { return session.joined().epoch(); }
  const v1::Joined& joined() const { return session.joined(); }
  std::vector<int> holders() const;

  const int rank;
  Reporter reporter;
  client::Session session;
  std::optional<Answer> answer;
  std::vector<Error> failures;  // As on_failure would get them.
  std::vector<StallWarning> warnings;
  std::vector<bool> looks;  // As on_look would get them.
  v1::Heartbeat last_heartbeat;
  v1::WorkerMessage last_call;
  int inquiries = 0;
  int streams_opened = 0;

  bool frozen = false;       // It neither runs nor reads; what it is sent waits.
  bool deaf = false;         // What it is sent is lost.
  bool unreachable = false;  // New streams fail.

 private:
  friend class Cluster;
  void Begin();
  bool Pump();

  Cluster& cluster_;
  std::optional<server::StreamId> stream_;
  std::deque<server::Message> inbox_;
  std::vector<Shard> shards_;
  v1::Declared layout_;
};

// A job's workers, by rank.
using Job = std::deque<Worker>;

class Cluster {
 public:
  // With `stored`, the coordinator has a store.
  explicit Cluster(const server::Config& config = {}, bool stored = false,
                   std::optional<size_t> max_record_bytes = std::nullopt);

  // All of a job's ranks, joined. Rank r runs on host "node<r>" with pid 100 + r.
  Job& Start(int world_size, const std::string& name = "run1", const std::string& host = "node");
  Job& StartWithLayout(int world_size);  // Ready for Finish.
  // One more process, which has called Join.
  Worker& Add(const v1::Join& identity, Time timeout = minutes(5));
  Worker& Add(int rank, int world_size, const std::string& name = "run1");
  // A worker of an elastic job.
  Worker& AddToPool(int min_workers, int max_workers, const std::string& name = "run1",
                    int multiple_of = 1);
  v1::Join Identity(int rank, int world_size, const std::string& name = "run1");

  // Opens a stream with no session behind it, and returns the replies to `message`.
  std::vector<v1::CoordinatorMessage> SendOnNewStream(const v1::WorkerMessage& message);

  // Kills the coordinator, and starts another on its store, if it has one.
  void Restart();

  void Wait(Time duration, Time tick = server::Coordinator::kTick);
  Time now() const { return now_; }
  v1::JobStatus Status(const std::string& name = "run1") const;

  server::Coordinator coordinator;
  std::map<std::string, v1::JobRecord> store;
  std::optional<Error> store_failure;  // What every write gets.
  bool watched = false;                // Of the workers that are added next.
  int writes = 0;
  std::vector<server::Event> events;

 private:
  friend class Worker;
  void Route();
  void Settle();

  void Boot();

  server::Config config_;
  std::optional<size_t> max_record_bytes_;
  std::optional<v1::Leadership> leadership_;
  Time now_ = std::chrono::hours(1);
  std::deque<Job> jobs_;
  std::map<server::StreamId, Worker*> streams_;
  std::deque<Worker*> ready_;
  uint64_t last_id_ = 0;
};

v1::Contribution Barrier(const std::string& tag = "");
v1::Contribution Sum(const std::vector<double>& values, const std::string& tag = "");
v1::Contribution Max(const std::vector<double>& values);
v1::Contribution Gather(const std::vector<double>& values);
v1::Contribution Abort(const std::string& reason);

// What an error must be. Its message must hold each of `facts`.
struct Expected {
  ErrorKind kind;
  std::vector<int> ranks;
  std::vector<std::string> facts;
};

testing::AssertionResult Is(const Error& error, const Expected& expected);
testing::AssertionResult Is(const v1::Error& error, const Expected& expected);
testing::AssertionResult Failed(const Worker& worker, const Expected& expected);
// With the very same error on each.
testing::AssertionResult AllFailed(const Job& job, const Expected& expected);
testing::AssertionResult AllOk(const Job& job);
// Runs a sum on the group of all ranks, and checks it.
testing::AssertionResult CarriesOn(Job& job);

}  // namespace gradcoord::test
