#pragma once

#include <cstdint>
#include <optional>

#include "gradcoord/core/error.h"
#include "gradcoord/v1/history.pb.h"
#include "gradcoord/v1/round.pb.h"

namespace gradcoord::server {

class Roster;

// What has happened to a job, over all its epochs, in at most about 16 KB. No result depends on
// it. Its Job owns it. Not thread-safe.
//
// The cause is the first failure since the last step that committed, so a job that recovers has
// none. An error that ranks can carry on from becomes the cause only if the job ends on it.
class JobHistory {
 public:
  const v1::JobHistory& get() const { return history_; }
  void Load(const v1::JobHistory& history);

  void OnEpoch(uint64_t number, int world_size);
  void OnRoundPassed() { error_is_last_ = false; }
  // A step of all ranks. It numbers one that they did not, and logs one that is not finite.
  int64_t OnStep(std::optional<int64_t> number, const v1::StepResult& step, bool has_loss,
                 bool is_scaled, Roster& roster);
  void OnStraggler(const v1::Straggler& straggler) { *history_.mutable_straggler() = straggler; }

  void OnError(const Error& error, const Roster& roster);  // Of a round, a group or the epoch.
  void MarkErrorAsSymptom();                               // The last.
  // While it lasts it is the cause of whatever follows, as when someone kills the job for it.
  void OnHang(const Error& warning, const Roster& roster) { hang_ = MakeCause(warning, roster); }
  void OnHangOver() { hang_.reset(); }
  void OnEpochFailed(const Error& error);
  void OnSymptom(const Error& error, const Roster& roster);
  // A rank is ending on an error of this kind. Returns whether it is one that the job gave it.
  bool OnEcho(ErrorKind kind);

  void End(bool is_done);

 private:
  v1::JobHistory::Cause MakeCause(const Error& error, const Roster& roster) const;
  void KeepIfFirst(const v1::JobHistory::Cause& cause);

  v1::JobHistory history_;
  std::optional<v1::JobHistory::Cause> last_error_;  // Since the last step.
  bool error_is_last_ = false;                       // No round has passed since.
  std::optional<v1::JobHistory::Cause> hang_;
  uint64_t steps_since_logged_ = 0;
};

}  // namespace gradcoord::server
