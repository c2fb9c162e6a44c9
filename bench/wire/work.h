#pragma once

// What the ranks of the round and scale benchmarks hold, and the answers that they must get.

#include <chrono>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "gradcoord/core/shard.h"

namespace gradcoord::bench {

using Clock = std::chrono::steady_clock;

inline double SecondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

[[noreturn]] inline void Fail(const std::string& why) {
  std::fprintf(stderr, "%s\n", why.c_str());
  std::_Exit(1);
}

inline int ParseCount(const char* text) {
  int count = 0;
  if (!absl::SimpleAtoi(text, &count) || count < 0) Fail(std::string{text} + " is not a count");
  return count;
}

// Each command on standard input is answered with one line.
inline void Answer(double seconds) {
  std::printf("%.9g\n", seconds);
  std::fflush(stdout);
}

// Even partitions are split over all ranks, and odd ones are copied on all, so that the replica
// check has work. A rank holds one element of each.
inline std::vector<Shard> ShardsOf(int rank, int world_size, int partitions) {
  std::vector<Shard> shards;
  for (int i = 0; i < partitions; ++i) {
    const std::string name = "model.layers." + std::to_string(i) + ".self_attn.weight";
    shards.push_back(i % 2 == 0 ? Shard{.name = name,
                                        .shape = {world_size},
                                        .shard_rank = rank,
                                        .shard_world = world_size}
                                : Shard{.name = name, .shape = {1}, .replicas = world_size});
  }
  return shards;
}

// These change with the round, so a stale answer is a wrong one. Every rank's weight is 1.
inline float GradientOf(int64_t round) { return 0.1F * static_cast<float>(1 + round % 97); }
inline double LossOf(int rank, int64_t round) { return static_cast<double>(rank + round); }

inline void Expect(const char* what, int64_t round, double got, double wanted) {
  if (std::abs(got - wanted) <= 1e-14 * wanted) return;
  Fail("round " + std::to_string(round) + " gave a " + what + " of " + std::to_string(got) +
       ", and not " + std::to_string(wanted));
}

inline void CheckLossSum(int world_size, int64_t round, double loss_sum) {
  Expect("loss", round, loss_sum,
         world_size * (LossOf(0, round) + LossOf(world_size - 1, round)) / 2);
}

inline void CheckNorm(int world_size, int partitions, int64_t round, double norm) {
  const int copied = partitions / 2;
  const double elements = static_cast<double>(partitions - copied) * world_size + copied;
  Expect("norm", round, norm, GradientOf(round) * std::sqrt(elements) / world_size);
}

}  // namespace gradcoord::bench
