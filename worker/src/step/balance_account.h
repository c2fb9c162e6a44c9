#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "gradcoord/v1/round.pb.h"
#include "gradcoord/worker/balance.h"

namespace gradcoord::worker {

// One step's copy of what a Balance has due, from which the step's messages are made while the next
// window already adds to the Balance. A LayoutStep owns it, and one thread uses it at a time. The
// Balance outlives its use.
class BalanceAccount {
 public:
  // Adds the sums that a queued step has fetched from its device: see Projections::TakeQueued.
  void AddFetched(const std::byte* projections);

  void Summarise(v1::Balance& balance) const;
  void Itemise(v1::ShardSums& sums) const;

  // A GPU's sums are read once a step, so they do not tell the microbatch.
  void FindOriginOnGpu(OriginSearch& search) const;

 private:
  friend class gradcoord::Balance;

  struct Line : Balance::Sums {
    const Balance::Entry* entry;
    size_t index;  // The entry's.

    double Variance() const;
    bool IsUntouched() const;
  };

  bool warns_ = false;
  uint32_t sets_ = 0;  // None if the step is not checked.
  std::vector<Line> lines_;
};

}  // namespace gradcoord::worker
