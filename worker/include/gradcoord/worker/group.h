#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "gradcoord/core/shard.h"
#include "gradcoord/worker/channel.h"
#include "gradcoord/worker/layout.h"

namespace gradcoord {

enum class Reduction { kSum, kMax, kMin };

// Ranks that make the same calls in the same order. Each call is one round, and gives every member
// the same answer or the same error (docs/errors.md). A `tag` is any label that must match too.
class Group {
 public:
  // The caller's place among the members, and their number. For a job, its rank and world size.
  int rank() const { return rank_; }
  int world_size() const { return world_size_; }

  // A sum is exact and rounded once, so it does not depend on the order of arrival. NaN propagates.
  absl::StatusOr<std::vector<double>> AllReduce(std::span<const double> values, Reduction reduction,
                                                std::string_view tag = "");

  // One list for each member, in the order of their ranks. All give the same number of values.
  absl::StatusOr<std::vector<std::vector<double>>> AllGather(std::span<const double> values,
                                                             std::string_view tag = "");

  absl::Status Barrier(std::string_view tag = "");

  // Declares every floating parameter that this rank holds, and checks the whole across ranks.
  absl::StatusOr<Layout> Declare(std::vector<Shard> shards);

  // Takes the place of this rank's next call, whichever that was, and fails that round for every
  // member. Returns the round's error, which is another rank's if that came first.
  absl::Status Abort(std::string_view reason);

 private:
  friend class Job;
  Group(worker::Channel channel, int rank, int world_size);

  worker::Channel channel_;
  int rank_;
  int world_size_;
};

}  // namespace gradcoord
