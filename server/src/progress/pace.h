#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "gradcoord/core/time.h"
#include "gradcoord/v1/status.pb.h"

namespace gradcoord::server {

// Compares the time that an epoch's ranks work for each step, and names those that keep being slow.
// No result depends on it, and it evicts nobody. Its Roster owns it. Not thread-safe.
//
// A rank should take as long as the median of its role. One that is alone in its role, as a stage
// of a pipeline may be, should keep the place among the others that it had in the first steps.
//
// Each step that is clearly slow raises a rank's score, and each other lowers it twice as much. So
// a slow rank is named in about 30 steps, and one that is slow in half its steps almost never.
// Where batches are too uneven for that, a rank is named when its excess over its role's mean,
// summed over many steps, is far beyond what chance gives.
class Pace {
 public:
  struct Verdict {
    std::optional<int> slowest;  // If one was clearly slow in this step.
    Time lost{};                 // To the slowest, however little.
    bool is_news = false;        // A rank has just been named.
  };

  explicit Pace(int size) : size_(size) {}

  void Add(int rank, const v1::Work& work);
  Verdict EndStep();  // After Add for every rank.

  // The named rank that has lost the most. It has no host, pid or epoch.
  std::optional<v1::Straggler> Worst() const;
  void Tell(int rank, v1::MemberStatus& status) const;

 private:
  using Phases = std::array<float, v1::Phase_ARRAYSIZE>;  // Times are in microseconds.

  struct Rank {
    uint32_t role = 0;
    Phases last{};
    float total = 0;
    float expected = 0;
    Phases mean{};
    float mean_expected = 0;
    int score = 0;
    int good_steps = 0;          // In a row.
    float surplus = 0;           // Over the mean of its role's others, in this step.
    float sum = 0, squares = 0;  // Of those, less the margin, since the sum was last 0.
    bool is_named = false;
    double lost = 0;
    // If it is alone in its role: its first totals, and those over the others' mean.
    std::vector<float> first_totals, first_ratios;
  };

  void Expect();
  static float Evidence(Rank& rank, bool is_slow);
  float ExpectAlone(Rank& rank, float others) const;

  int size_;
  std::vector<Rank> ranks_;  // Empty until the first reports.
  std::vector<int> by_role_;
  bool is_sorted_ = false;
  std::vector<float> totals_;
  uint64_t steps_ = 0;
  int named_ = 0;
};

}  // namespace gradcoord::server
