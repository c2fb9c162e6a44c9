#pragma once

#include <optional>

#include "elastic/held_state.h"
#include "flags.h"
#include "model/corpus.h"
#include "model/model.h"
#include "report/progress.h"
#include "report/step_log.h"

namespace gradcoord::trainer {

// What a process keeps through all its epochs. Main owns it, and only the main thread changes it.
struct Worker {
  const Flags& flags;
  const Corpus& corpus;
  Model<float>& model;
  Progress& progress;
  std::optional<StepLog> log;  // If this process may be rank 0.
  Recipe recipe{};
  HeldState held;
  bool stayed_after_signal = false;  // To keep the state alive.
};

}  // namespace gradcoord::trainer
