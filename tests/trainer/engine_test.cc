#include "engine/engine.h"

#include <gtest/gtest.h>

#include <barrier>
#include <cmath>
#include <condition_variable>
#include <csignal>
#include <future>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "model/random.h"

namespace gradcoord::trainer {
namespace {

using Floats = std::vector<float>;

// The first is too small to give every rank an element.
const std::vector<Shard> kParameters = {{"small", {2}}, {"large", {7, 10007}}};
constexpr int kSize = 70051;

Floats OwnSlice(const Sharding& sharding, const Floats& whole) {
  Floats slice(sharding.slice_size());
  sharding.Take(whole, sharding.placement().shard_rank(), slice);
  return slice;
}

TEST(Sharding, TakePadsEachShardAndPutIgnoresThePadding) {
  const std::vector<Shard> parameters = {{"a", {5}}, {"b", {2}}};
  const Sharding sharding(parameters, {.rank = 5, .world_size = 6, .replicas = 2});
  const Floats whole = {1, 2, 3, 4, 5, 6, 7};
  Floats slices(9, -1);
  for (int rank = 0; rank < 3; ++rank) sharding.Take(whole, rank, {&slices[3 * rank], 3});
  EXPECT_EQ(slices, (Floats{1, 2, 6, 3, 4, 7, 5, 0, 0}));
  EXPECT_EQ(OwnSlice(sharding, whole), (Floats{5, 0, 0}));
  EXPECT_EQ(sharding.shards()[1], (Shard{"b", {2}, 2, 3, 2}));
  EXPECT_EQ(sharding.ShardOf(std::span(slices), 1).data(), &slices[2]);

  slices[7] = slices[8] = 99;
  Floats joined(7);
  for (int rank = 0; rank < 3; ++rank) sharding.Put({&slices[3 * rank], 3}, rank, joined);
  EXPECT_EQ(joined, whole);
}

TEST(Sharding, FitReplicasKeepsAsManyCopiesAsWereAskedForIfItCan) {
  EXPECT_EQ(FitReplicas(1, 5), 1);
  EXPECT_EQ(FitReplicas(2, 6), 2);
  EXPECT_EQ(FitReplicas(2, 9), 3);
  EXPECT_EQ(FitReplicas(3, 2), 2);
}

// Ranks are threads here, with real Gloo connections between them.
class EngineTest : public testing::Test {
 protected:
  EngineTest() { std::signal(SIGPIPE, SIG_IGN); }

  EngineOptions Options() {
    KeyStore keys;
    keys.set = [this](const std::string& key, const std::string& value) {
      const std::lock_guard lock(mutex_);
      keys_[key] = value;
      changed_.notify_all();
      return absl::OkStatus();
    };
    keys.get = [this](const std::string& key) -> absl::StatusOr<std::string> {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return keys_.contains(key); });
      return keys_[key];
    };
    return {keys, "127.0.0.1", std::chrono::hours(1), failure_.get_token()};
  }

  template <typename Body>
  static void OnEachRank(int world_size, const Body& body) {
    std::vector<std::jthread> threads(world_size);
    for (int rank = 0; rank < world_size; ++rank) threads[rank] = std::jthread(body, rank);
  }

  // Connects two ranks, of which `absent` publishes its address and then goes no further until
  // the other has its result. Returns that result.
  absl::Status ConnectToAbsentRank(int absent, std::chrono::milliseconds timeout) {
    std::promise<absl::Status> promise;
    const std::shared_future<absl::Status> result = promise.get_future();
    OnEachRank(2, [&](int rank) {
      EngineOptions options = Options();
      if (rank == absent) {
        options.keys.get = [&, get = options.keys.get](const std::string& key) {
          absl::StatusOr<std::string> value = get(key);
          if (key.find("rank_") != std::string::npos) return value;  // A host name.
          result.wait();
          return absl::StatusOr<std::string>(absl::CancelledError());
        };
      } else {
        options.timeout = timeout;
      }
      const absl::Status status = Engine({kParameters, {rank, 2}}).Connect(options);
      if (rank != absent) promise.set_value(status);
    });
    keys_.clear();
    return result.get();
  }

  void RequestStop() { failure_.request_stop(); }

 private:
  std::stop_source failure_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::string, std::string> keys_;
};

class PlacedEngineTest : public EngineTest,
                         public testing::WithParamInterface<std::pair<int, int>> {};

Floats RandomFloats(uint64_t seed, uint64_t index) {
  Random random(seed, Purpose::kParameters, index);
  Floats values(kSize);
  for (float& value : values) value = random.Signed() / 3;
  return values;
}

TEST_P(PlacedEngineTest, GathersTheModelAndGivesReplicasTheSameBitsOfTheSumAndAnyRanksFlag) {
  const int world_size = GetParam().first;
  const int replicas = GetParam().second;
  constexpr int kSteps = 2;
  std::vector<std::vector<Floats>> reduced(kSteps, std::vector<Floats>(world_size));
  std::barrier round(world_size);
  OnEachRank(world_size, [&](int rank) {
    const Sharding sharding(kParameters, {rank, world_size, replicas});
    Engine engine(sharding);
    ASSERT_EQ(engine.Connect(Options()), absl::OkStatus());
    round.arrive_and_wait();
    for (int step = 0; step < kSteps; ++step) {
      const Floats values = RandomFloats(step, world_size);
      Floats gathered(kSize);
      EXPECT_EQ(engine.Gather(OwnSlice(sharding, values), gathered), absl::OkStatus());
      EXPECT_TRUE(gathered == values);
      reduced[step][rank].resize(sharding.slice_size());
      const bool flag = step == 0 && rank == world_size - 1;
      EXPECT_EQ(engine.Reduce(RandomFloats(step, rank), reduced[step][rank], flag),
                absl::StatusOr<bool>(step == 0));
      round.arrive_and_wait();
    }
  });

  for (int step = 0; step < kSteps; ++step) {
    Floats sum(kSize);
    for (int rank = 0; rank < world_size; ++rank) {
      const Floats added = RandomFloats(step, rank);
      for (int i = 0; i < kSize; ++i) sum[i] += added[i];
    }
    for (int rank = 0; rank < world_size; ++rank) {
      const Placement placement = {rank, world_size, replicas};
      const Floats expected = OwnSlice({kParameters, placement}, sum);
      const Floats& actual = reduced[step][rank];
      for (size_t i = 0; i < expected.size(); ++i) ASSERT_NEAR(actual[i], expected[i], 2e-6) << i;
      EXPECT_TRUE(actual == reduced[step][placement.shard_rank()]) << "rank " << rank;
    }
  }
}

TEST_P(PlacedEngineTest, MergeGivesEveryRankTheBitsOfShardsFromAnotherSharding) {
  const int world_size = GetParam().first;
  const int givers = (world_size + 1) / 2;
  std::barrier round(world_size);
  OnEachRank(world_size, [&](int rank) {
    const Sharding sharding(kParameters, {rank, world_size, GetParam().second});
    Engine engine(sharding);
    ASSERT_EQ(engine.Connect(Options()), absl::OkStatus());
    round.arrive_and_wait();
    for (int array = 0; array < 3; ++array) {
      Floats values = RandomFloats(array, 0);
      values[9] = -0.0F;
      Floats whole(kSize);
      if (const int shard = world_size - 1 - rank; shard < givers) {
        const Sharding old(kParameters, {shard, givers});
        old.Put(OwnSlice(old, values), shard, whole);
      }
      EXPECT_EQ(engine.Merge(whole), absl::OkStatus());
      EXPECT_TRUE(whole == values && std::signbit(whole[9]));
    }
    round.arrive_and_wait();
  });
}

INSTANTIATE_TEST_SUITE_P(WorldSizeAndReplicas, PlacedEngineTest,
                         testing::ValuesIn(std::vector<std::pair<int, int>>{
                             {1, 1}, {2, 1}, {3, 1}, {4, 1}, {7, 1}, {3, 3}, {6, 2}, {6, 3}}));

TEST_F(EngineTest, CallThatWaitsOnALiveRankFailsOnAStopRequest) {
  std::barrier round(3);
  OnEachRank(3, [&](int rank) {
    const Sharding sharding(kParameters, {rank, 3});
    EngineOptions options = Options();
    if (rank == 2) options.failure = {};  // It keeps its connections open, and never gathers.
    Engine engine(sharding);
    ASSERT_EQ(engine.Connect(options), absl::OkStatus());
    round.arrive_and_wait();
    if (rank == 2) {
      RequestStop();
    } else {
      Floats whole(kSize);
      Floats slice(sharding.slice_size());
      EXPECT_FALSE((rank == 0 ? engine.Gather(slice, whole) : engine.Merge(whole)).ok());
      EXPECT_FALSE(engine.Reduce(whole, slice).ok());
    }
    round.arrive_and_wait();
  });
}

// Gloo decides from the ports which end of a pair dials. That end connects without help, so this
// tries until the absent rank is the one that should dial.
TEST_F(EngineTest, ConnectToARankThatNeverDialsTimesOut) {
  int tries = 0;
  while (ConnectToAbsentRank(tries % 2, std::chrono::milliseconds(100)).ok()) {
    ASSERT_LT(++tries, 64);
  }
}

TEST_F(EngineTest, ConnectWithAFailingStoreReturnsItsMessage) {
  EngineOptions options = Options();
  options.keys.get = [](const std::string&) { return absl::UnavailableError("no such key"); };
  const absl::Status status = Engine({kParameters, {1, 2}}).Connect(options);
  EXPECT_NE(status.message().find("no such key"), std::string::npos) << status;
}

}  // namespace
}  // namespace gradcoord::trainer
