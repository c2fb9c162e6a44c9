#pragma once

#include <cstdint>

#include "gradcoord/core/step.h"

namespace gradcoord::trainer {

// A step that has committed.
struct StepRecord {
  int64_t step = 0;  // From 1.
  int world_size = 1;
  uint64_t epoch = 1;
  StepResult result;
};

}  // namespace gradcoord::trainer
