#pragma once

#include <filesystem>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "gradcoord/core/arguments.h"
#include "gradcoord/core/shard.h"
#include "gradcoord/worker/channel.h"
#include "gradcoord/worker/layout.h"

namespace gradcoord {

enum class Reduction { kSum, kMax, kMin };

// Ranks that make the same calls in the same order. Each call is one round, and gives every member
// the same answer or the same error (docs/reference/errors.md). A `tag` is any label that must
// match too.
class Group {
 public:
  // For the library's own use. Job::OpenGroup makes one for a caller.
  explicit Group(worker::Channel channel) : channel_(std::move(channel)) {}

  // The caller's place among the members, and their number. For a job, its rank and world size.
  int rank() const { return channel_.rank; }
  int world_size() const { return channel_.world_size; }

  // A sum is exact and rounded once, so it does not depend on the order of arrival. NaN propagates.
  absl::StatusOr<std::vector<double>> AllReduce(std::span<const double> values, Reduction reduction,
                                                std::string_view tag = "");

  // One list for each member, in the order of their ranks. All give the same number of values.
  absl::StatusOr<std::vector<std::vector<double>>> AllGather(std::span<const double> values,
                                                             std::string_view tag = "");

  absl::Status Barrier(std::string_view tag = "");

  // Declares every floating parameter that this rank holds, and checks the whole across ranks.
  //
  // A LayoutError unless, for each partition: its holders agree on shape, replicas and frozen; for
  // each shard_world in use, every index is held equally often, holders of one index own equally
  // many elements, and the indices total the shape; and the shards make exactly `replicas` complete
  // copies.
  absl::StatusOr<Layout> Declare(std::vector<Shard> shards);

  // Declares the shards that Layout::Save wrote on this rank, in a group of the same size.
  absl::StatusOr<Layout> RestoreLayout(const std::filesystem::path& path);

  // Reduces this rank's terms, and totals them exactly over the group.
  absl::StatusOr<CompletedLoss> CompleteLoss(const LossTerms& terms, std::string_view tag = "");
  // The same, for terms that are already reduced.
  absl::StatusOr<CompletedLoss> CompleteTotals(const LossTotals& totals, std::string_view tag = "");

  // For each collective of a forward pass, whether any member's loss depends on it, directly or
  // through later ones. OrderError, naming the first record on which members differ.
  absl::StatusOr<std::vector<bool>> AgreeScope(std::span<const ScopeRecord> records,
                                               std::string_view tag = "");

  // Takes the place of this rank's next call, whichever that was, and fails that round for every
  // member. Returns the round's error, which is another rank's if that came first.
  // If the engine has timed out, that is a StallError which names the ranks that it waited for.
  absl::Status Abort(std::string_view reason, FailureSource source = FailureSource::kOwn);
  // The same as a LayoutError, for a rank that cannot work out what to declare.
  absl::Status RefuseLayout(std::string_view reason);

 private:
  friend class Job;

  worker::Channel channel_;
};

}  // namespace gradcoord
