#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "gradcoord/core/sketch.h"
#include "gradcoord/core/step.h"
#include "operations/operation.h"

namespace gradcoord::server {

// The balance check of one step: whether, over all members, the gradients that arrived are those
// that backward produced. It judges the totals of a few sets of partitions, and only if those
// differ the partitions. A step owns it, and lends it the rest. Not thread-safe.
class Balances {
 public:
  Balances(const GroupContext& group, Reservation& memory) : group_(group), memory_(memory) {}

  // For each member. Says why its balance is malformed.
  std::optional<std::string> Add(const v1::Balance& balance);

  bool warns() const { return warns_; }

  // Then: whether some set's totals differ by more than rounding explains.
  bool Differ(const GradientTotals& gradients);

  // If so, for each member, and then the verdict.
  std::optional<Error> AddDetails(int member, const v1::ShardSums& sums);
  std::optional<Error> Explain() const;

 private:
  struct Set {
    sketch::SignedSums gap{};
    double variance = 0;
  };

  struct Partition {
    sketch::SignedSums produced{};
    sketch::SignedSums arrived{};
    double variance = 0;
    double other_ratio = 1;
    bool untouched = true;
    // What each rank produced. To bound the memory, only in the set that differs most.
    std::vector<std::pair<int, sketch::SignedSums>> by_rank;

    sketch::SignedSums Gap(double ratio = 1) const {
      return sketch::Plus(arrived, -ratio, produced);
    }
  };

  bool IsRounding(const sketch::SignedSums& gap, double variance, double floor) const;
  Error Tell(const std::string& name, const Partition& partition) const;

  const GroupContext& group_;
  Reservation& memory_;

  uint32_t checked_ = ~uint32_t{0};  // The sets that all members have checked.
  double terms_ = 0;
  bool warns_ = true;
  std::vector<Set> sets_;  // Empty until a member has a total.

  double negligible_ = 0;
  uint32_t differing_ = 0;
  int worst_ = 0;
  bool has_all_details_ = true;
  std::map<std::string, Partition> partitions_;  // Of the sets that differ.
};

}  // namespace gradcoord::server
