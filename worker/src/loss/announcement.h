#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "gradcoord/core/step.h"

namespace gradcoord::worker {

// The weights of a step that knew them before its first backward, so that its gradients are born
// divided by them. Plain data.
struct Announcement {
  TermWeights own;
  TermWeights total;  // Over all ranks.

  // The step's StepSettings::divisor. With no weight at all it has none, and so leaves zeros.
  std::optional<int64_t> Divisor() const;

  // Gives `loss` every term, so that the result has also those that no microbatch had.
  void AddTermsTo(LossTotals& loss) const;
};

// Why this rank's loss does not fit what was announced, if anything was, or nothing.
std::optional<std::string> CheckAnnounced(const std::optional<Announcement>& announced,
                                          const LossTotals& loss);

}  // namespace gradcoord::worker
