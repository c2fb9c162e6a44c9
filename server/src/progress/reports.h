#pragma once

#include <optional>
#include <string>
#include <vector>

#include "budget.h"
#include "gradcoord/core/time.h"
#include "gradcoord/v1/status.pb.h"
#include "gradcoord/v1/stream.pb.h"

namespace gradcoord::server {

// What each rank of an epoch last said of its progress, timed by the coordinator's clock. Its
// Roster owns it. Not thread-safe.
//
// A report is a claim, and may be anything. One that is too large, or has no room, loses its lists
// and words. Reports take at most a quarter of the job's budget, so they never fail a round.
class Reports {
 public:
  struct Report {
    std::optional<v1::Progress> progress;
    Time heard{};
    Time still_since{};
    Time waiting_since{};  // Of its wait, or its last,
    Time waiting_until{};  // and when it was last heard to be in it.
    Time round_at{};       // When it last entered or left one.
    std::optional<std::string> stack;
    Time stack_at{};
    std::optional<Time> stack_asked_at;  // Until it answers.
    size_t charged = 0;
  };

  Reports(int size, Budget& budget)
      : reports_(size), most_bytes_(budget.limit() / 4), memory_(budget) {}

  const Report& operator[](int rank) const { return reports_[rank]; }
  bool any_waiting() const { return waiting_ > 0; }

  void OnHeartbeat(int rank, uint64_t epoch, const v1::Heartbeat& heartbeat, Time now);
  void OnRound(int rank, Time now);  // It has entered or left one, so it has moved.

  // What the rank waits in. Null if it does not, or has been silent for too long to be believed.
  const v1::EngineWait* WaitOf(int rank, Time now) const;

  // For how long it has shown no sign of life, and has not been known to wait in the engine. Zero
  // in a phase that may be long, and without end if it reports nothing.
  Time Stillness(int rank, Time now) const;

  void WantStack(int rank, Time now);
  bool AwaitsStack(int rank, Time now) const;       // It was asked lately, and has not answered.
  const std::string* PresentStack(int rank) const;  // Null if it has moved since the last.

  // `in step 6, in phase "data"`, with a comma before it. Empty if it reports nothing.
  std::string Where(int rank) const;
  void Tell(int rank, Time now, v1::MemberStatus& status) const;

 private:
  bool Charge(Report& report, size_t bytes);

  std::vector<Report> reports_;
  int waiting_ = 0;
  size_t most_bytes_;
  Reservation memory_;
};

}  // namespace gradcoord::server
