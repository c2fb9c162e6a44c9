// Many streams at once, which the server's threads share, and large messages, which it postpones.

#include <thread>

#include "gradcoord/proto/repeated.h"
#include "wire_test.h"

namespace gradcoord::wire {
namespace {

constexpr int kManyValues = 4096;

v1::WorkerMessage Sums(uint64_t sequence, double value, int count) {
  v1::WorkerMessage message = Sum(sequence, value);
  proto::Pad(message.mutable_contribution()->mutable_all_reduce()->mutable_values(), count, value);
  return message;
}

TEST_F(WireTest, CrowdGetsEverySumOfSmallAndLargeMessages) {
  constexpr int kRanks = 12;
  constexpr int kRounds = 60;
  Start();
  std::vector<std::jthread> ranks;
  ranks.reserve(kRanks);
  for (int rank = 0; rank < kRanks; ++rank) {
    ranks.emplace_back([rank, &stream = Open(Join(rank, kRanks))] {
      Await(stream, Body::kJoined);
      v1::WorkerMessage heartbeat;
      heartbeat.mutable_heartbeat();
      for (int round = 1; round <= kRounds; ++round) {
        const int count = round % 3 == 0 ? kManyValues : 1;
        stream.Send(Sums(round, rank + round, count));
        stream.Send(heartbeat);
        const v1::Result result = Await(stream, Body::kResult).result();
        ASSERT_EQ(result.values().values_size(), count) << result.ShortDebugString();
        ASSERT_EQ(result.values().values(count - 1), kRanks * (round + (kRanks - 1) / 2.0));
      }
    });
  }
}

TEST_F(WireTest, LargeMessageIsNotOvertakenByTheNextOfItsStream) {
  Start();
  auto [zero, one] = FormPair();
  v1::WorkerMessage leave;
  leave.mutable_leave();
  zero.Send(Sums(1, 1, kManyValues));
  zero.Send(leave);
  Await(zero, Body::kGoodbye);

  one.Send(Sums(1, 2, kManyValues));
  const v1::Result result = Await(one, Body::kResult).result();
  ASSERT_EQ(result.values().values_size(), kManyValues) << result.ShortDebugString();
  EXPECT_EQ(result.values().values(0), 3);
}

TEST(ServerThreads, MustBeAtLeastOne) {
  for (const server::ServerOptions& options :
       {server::ServerOptions{.threads = 0}, server::ServerOptions{.workers_per_thread = 0}}) {
    EXPECT_EQ(server::Server::Start("127.0.0.1:0", {}, options).status().code(),
              absl::StatusCode::kInvalidArgument);
  }
}

}  // namespace
}  // namespace gradcoord::wire
