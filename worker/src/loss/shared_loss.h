#pragma once

#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "gradcoord/worker/group.h"

namespace gradcoord::worker {

// Counts once a loss that several ranks report, and checks in the first steps that they do report
// the same. A LayoutStep owns it, and calls it on every member in every step that has a loss.
class SharedLoss {
 public:
  SharedLoss(Channel channel, LossSharing sharing)
      : group_(std::move(channel)), sharing_(std::move(sharing)) {}

  // This rank's part of the step's totals. It is a round while checks are left.
  absl::StatusOr<LossTotals> Part(const LossTotals& loss);

  bool counts_here() const { return sharing_.first == group_.rank(); }

  // What the checks have to say, once.
  std::string TakeWarning() { return std::exchange(warning_, ""); }

 private:
  absl::Status Check(const LossTotals& loss);

  Group group_;
  LossSharing sharing_;
  // Parts of a loss can be equal by chance in the first step, as under a head that starts at zero.
  int checks_left_ = 3;
  std::string warning_;
};

}  // namespace gradcoord::worker
