#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "gradcoord/core/error.h"
#include "gradcoord/core/time.h"

namespace gradcoord::v1 {
class StepResult;
}  // namespace gradcoord::v1

namespace gradcoord::server {

// Something that happened to a job, for those who watch. Names come from workers.
struct Event {
  enum class Kind {
    kJobStarted,  // Or taken over. It comes before the job's other events,
    kJobEnded,    // and this after them.
    kEpochFormed,
    kRoundEnded,
    // A round, group or epoch failed, or a Join was refused. Only the last may be of a job that has
    // not started, or of none.
    kRefusal,
    kWarning,  // A long wait, or copies that differ under ReplicaCheck::kWarn.
  };

  Kind kind;
  std::string job;
  uint64_t epoch = 0;

  // Of kRefusal and kWarning; and of a round that failed, where only the kind is set.
  std::optional<Error> error;

  // Of kRoundEnded.
  const char* call = "";   // One of a fixed few, such as "finish_step".
  bool whole_job = false;  // The round was of the group of all ranks.
  Time duration{};         // From the first contribution to the answer,
  Time wait{};  // and to the last, or what the step lost to its slowest rank if that is more.
  std::shared_ptr<const v1::StepResult> step;  // If it was a step that succeeded,
  std::optional<int64_t> step_number;  // and the workers numbered it or it was of all ranks.
  bool has_loss = false;
};

}  // namespace gradcoord::server
