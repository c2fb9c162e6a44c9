#pragma once

#include <gtest/gtest.h>

#include <chrono>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "gradcoord/proto/convert.h"
#include "gradcoord/server/server.h"
#include "gradcoord/worker/job.h"
#include "raw_stream.h"

namespace gradcoord::wire {

using Body = v1::CoordinatorMessage::BodyCase;

// The first claim of a process that is known by its rank.
inline v1::WorkerMessage Join(int rank, int world_size, const std::string& job = "raw") {
  v1::WorkerMessage message;
  v1::Join& join = *message.mutable_join();
  join.set_job(job);
  join.set_rank(rank);
  join.set_world_size(world_size);
  join.set_incarnation(1000 + rank);
  join.set_attempt(1);
  join.set_host("node-" + std::to_string(rank));
  return message;
}

inline v1::WorkerMessage Sum(uint64_t sequence, double value, uint64_t epoch = 1) {
  v1::WorkerMessage message;
  v1::Contribution& contribution = *message.mutable_contribution();
  contribution.mutable_round()->set_epoch(epoch);
  contribution.mutable_round()->set_sequence(sequence);
  contribution.mutable_all_reduce()->set_reduction(v1::REDUCTION_SUM);
  contribution.mutable_all_reduce()->add_values(value);
  return message;
}

// Skips pulses and alarms on the way. Throws, which fails the test, on anything else.
inline v1::CoordinatorMessage Await(RawStream& stream, Body body) {
  while (std::optional<v1::CoordinatorMessage> message = stream.Read()) {
    if (message->body_case() == body) return *std::move(message);
    if (!message->has_pulse() && !message->has_alarm()) {
      throw std::runtime_error("unexpected: " + message->ShortDebugString());
    }
  }
  throw std::runtime_error("the stream ended before a message of kind " + std::to_string(body));
}

inline double AwaitSum(RawStream& stream) {
  const v1::Result result = Await(stream, Body::kResult).result();
  if (result.values().values_size() != 1) throw std::runtime_error(result.ShortDebugString());
  return result.values().values(0);
}

inline Error AwaitError(RawStream& stream) {
  const v1::Result result = Await(stream, Body::kResult).result();
  if (!result.has_error()) throw std::runtime_error("no error: " + result.ShortDebugString());
  return proto::Decode(result.error());
}

// The stream must end cleanly after it.
inline Error AwaitGoodbye(RawStream& stream) {
  Error error = proto::Decode(Await(stream, Body::kGoodbye).goodbye().error());
  EXPECT_FALSE(stream.Read().has_value());
  EXPECT_EQ(stream.Finish(), absl::StatusCode::kOk);
  return error;
}

inline testing::AssertionResult Is(const Error& error, ErrorKind kind,
                                   const std::vector<int>& ranks, const std::string& phrase) {
  if (error.kind == kind && error.ranks == ranks &&
      error.message.find(phrase) != std::string::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure()
         << ErrorKindName(error.kind) << " of ranks " << testing::PrintToString(error.ranks) << ": "
         << error.message;
}

// A server in this process, and a real worker's job on it that must come through every test.
class WireTest : public testing::Test {
 protected:
  // No timer runs out, however busy the machine is.
  static server::Config Patient() {
    constexpr std::chrono::minutes kLong(10);
    return {.grace = kLong, .silence_timeout = kLong, .settle = kLong};
  }

  void Start(const server::Config& config = Patient()) {
    // Other suites have one thread.
    const server::ServerOptions options = {.threads = 3, .workers_per_thread = 1};
    server_ = server::Server::Start("127.0.0.1:0", config, options).value();
    bystander_.emplace(Connect({.address = address(), .job = "bystander"}).value());
  }

  void TearDown() override {
    if (bystander_) ExpectBystanderWorks();
  }

  void ExpectBystanderWorks() {
    const std::vector<double> values = {7};
    const auto sum = bystander_->AllReduce(values, Reduction::kSum);
    ASSERT_TRUE(sum.ok()) << Describe(sum.status());
    EXPECT_EQ(*sum, values);
  }

  const std::string& address() const { return server_->address(); }

  // Lives until the test ends.
  RawStream& Open(const std::optional<v1::WorkerMessage>& first = std::nullopt) {
    RawStream& stream = *streams_.emplace_back(std::make_unique<RawStream>(address()));
    if (first) stream.Send(*first);
    return stream;
  }

  // The two ranks of job "raw", in epoch 1.
  std::pair<RawStream&, RawStream&> FormPair() {
    RawStream& zero = Open(Join(0, 2));
    RawStream& one = Open(Join(1, 2));
    Await(zero, Body::kJoined);
    Await(one, Body::kJoined);
    return {zero, one};
  }

  std::unique_ptr<server::Server> server_;
  std::optional<Job> bystander_;

 private:
  std::vector<std::unique_ptr<RawStream>> streams_;
};

}  // namespace gradcoord::wire
