#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "gradcoord/v1/record.pb.h"
#include "gradcoord/v1/stream.pb.h"
#include "sim/schedule.h"

namespace gradcoord::sim {

// The lease and the jobs' records, behind calls that may be slow, fail, or take effect unanswered.
class Store {
 public:
  struct Lease {
    uint64_t term = 0;
    int holder = -1;  // A host, or none.
    int boot = 0;     // Which of that host's processes.
    bool holder_is_gone = false;
    uint64_t version = 0;
  };

  struct Entry {
    v1::JobRecord record;
    uint64_t term = 0;
    uint64_t version = 0;  // Zero if there is no such job.
  };

  // What a write found, or left.
  struct Swapped {
    bool done;
    uint64_t term;
    uint64_t version;
  };

  Store(bool flaky, Schedule& schedule) : flaky_(flaky), schedule_(schedule) {}

  // Runs `operation` at the store, at most once, even if `host` dies meanwhile. `done` gets its
  // result, or nothing if the call failed.
  template <typename Result>
  void Call(int host, const std::function<Result()>& operation,
            const std::function<void(const std::optional<Result>&)>& done) {
    const Fate fate = DrawFate(host);
    if (!fate.answered) schedule_.After(fate.ends, [done] { done(std::nullopt); });
    if (!fate.lands) return;
    schedule_.After(*fate.lands, [=, this] {
      const Result result = operation();
      if (fate.answered) schedule_.After(fate.ends - *fate.lands, [=] { done(result); });
    });
  }

  // The operations.
  const Lease& lease() const { return lease_; }
  bool SwapLease(Lease lease);
  std::vector<std::string> List() const;
  // Rewrites the job, so that an older leader's writes fail.
  Entry Fence(const std::string& job, uint64_t term);
  Swapped SwapJob(const std::string& job, const std::optional<v1::JobRecord>& record, uint64_t term,
                  uint64_t version);

  // Calls of `host` fail until then.
  void CutOff(int host, Time until) { cut_off_[host] = std::max(cut_off_[host], until); }
  // As a freed file lock would.
  void ShowDeath(int host);

  // If it has ever held that epoch, with that process at that rank: how often it had forgotten the
  // job, or seen it finish, before then.
  std::optional<int> Find(const std::string& job, const v1::Joined& joined,
                          uint64_t incarnation) const;
  // Apart from jobs that only an older leader's late write made, which the next takeover finds.
  bool HasOnlyPostMortems(size_t most) const;

  Time wall_clock() const { return schedule_.now() + skipped_; }
  void Skip(Time duration) { skipped_ += duration; }

 private:
  struct Fate {
    std::optional<Time> lands;
    bool answered;
    Time ends;
  };

  Fate DrawFate(int host);

  bool flaky_;
  Schedule& schedule_;
  Time skipped_{};
  Lease lease_;
  std::map<std::string, Entry> jobs_;
  uint64_t last_version_ = 0;
  std::map<int, Time> cut_off_;
  std::map<std::string, int> removals_;
  std::map<std::tuple<std::string, uint64_t, uint64_t, int, uint64_t>, int> memberships_;
};

}  // namespace gradcoord::sim
