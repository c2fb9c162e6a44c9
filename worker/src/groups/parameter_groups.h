#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "gradcoord/kernels/backend.h"
#include "gradcoord/v1/round.pb.h"
#include "gradcoord/worker/channel.h"
#include "gradcoord/worker/layout.h"

namespace gradcoord::worker {

// A write pass whose tasks lie together by limit, as QueuedWork takes them.
struct GroupedTasks {
  std::vector<kernels::ScaleTask> tasks;
  std::vector<size_t> ends;

  // Multiplies each group by the factor of its limit.
  std::optional<Error> Scale(kernels::Backend& backend, std::span<const GroupClip> limits) const;
};

// Which of a rank's shards belong to each of a step's norms and limits. It never changes once it is
// made, so a step and its queued round share it, from any thread.
//
// Below, `indices` has the shard of each of a step's gradients.
class ParameterGroups {
 public:
  using Shared = std::shared_ptr<const ParameterGroups>;

  static bool AreAskedFor(const StepSettings& settings) {
    return !settings.norms.empty() || settings.norms_by_partition || !settings.limits.empty();
  }

  // Why a step with these settings cannot take these gradients, or nothing.
  static std::optional<std::string> CheckWritten(const StepSettings& settings,
                                                 std::span<const Gradient> gradients);

  // With a `channel` it is a round, and succeeds on all members or on none.
  static absl::StatusOr<Shared> Match(const StepSettings& settings, std::span<const Shard> shards,
                                      const Aliases& aliases, const Channel* channel);

  // Whether `settings` has the same groups. The values of its limits may differ.
  bool IsFor(const StepSettings& settings) const;

  // Totals what the read pass found by group, in time that is linear in the groups' sizes.
  void Summarise(const StepSettings& settings, std::span<const int> indices,
                 std::span<const kernels::TensorStats> stats, v1::GroupSums& out) const;

  // Puts the groups' names into `result`. Returns false if it is not of these groups.
  [[nodiscard]] bool Name(std::span<const double> norms, StepResult& result) const;

  // For a step that has limits, and so a task for each gradient.
  GroupedTasks Sort(std::span<const int> indices, std::span<const kernels::ScaleTask> tasks) const;

 private:
  using Matches = std::vector<std::vector<uint32_t>>;  // For each shard, its patterns, ascending.

  struct Member {
    uint32_t group;
    uint32_t replicas;
    int shard;

    auto operator<=>(const Member&) const = default;
  };

  // The steps of Match, in order. Those that can fail say why.
  std::optional<std::string> ListPatterns(const StepSettings& settings);
  std::string Tag() const;
  Matches MatchOwn(std::span<const Shard> shards, const Aliases& aliases, v1::Matches& own) const;
  std::optional<std::string> CheckOverlap(const std::string& partition,
                                          std::span<const uint32_t> patterns) const;
  std::optional<std::string> CheckUnion(const v1::Matches& all,
                                        std::span<const Shard> shards) const;
  void Assign(const v1::Matches& all, std::span<const Shard> shards, Matches matches);

  size_t limits() const { return patterns_.size() - norm_of_.size(); }

  std::vector<NormGroup> norms_;
  bool by_partition_ = false;
  std::vector<std::string> patterns_;  // Those of the norms, and then those of the limits.
  std::vector<uint32_t> norm_of_;      // For each pattern of the first kind.
  uint64_t fingerprint_ = 0;

  std::vector<std::string> names_;  // Of the norms.
  std::vector<Member> members_;     // Sorted.
  std::vector<size_t> limit_of_;    // For each shard; limits() for one that remains.
};

}  // namespace gradcoord::worker
