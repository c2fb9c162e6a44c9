#include "plan.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "gradcoord/core/text.h"

namespace gradcoord::sim {
namespace {

// Group 1 has at least `least` ranks; the others may have just one.
void MakeGroups(Plan& plan, size_t least, Schedule& schedule) {
  plan.groups.resize(schedule.Between(2, 4));
  plan.groups[0].resize(plan.world_size);
  std::iota(plan.groups[0].begin(), plan.groups[0].end(), 0);
  for (size_t group = 1; group < plan.groups.size(); ++group) {
    std::vector<int>& ranks = plan.groups[group];
    while (ranks.size() < (group == 1 ? least : 1)) {
      ranks.clear();
      for (const int rank : plan.groups[0]) {
        if (!schedule.OneIn(3)) ranks.push_back(rank);
      }
    }
  }
}

Op OpFor(Trouble trouble) {
  if (trouble == Trouble::kWrongLayout) return Op::kDeclare;
  return trouble == Trouble::kWrongSettings || trouble == Trouble::kDrift ? Op::kStep : Op::kSum;
}

}  // namespace

bool Plan::Includes(int index, int rank) const {
  return std::binary_search(Members(index).begin(), Members(index).end(), rank);
}

std::string Plan::GroupName(int index) const {
  return program[index].group == 0 ? "" : "g" + std::to_string(program[index].group);
}

int Plan::Sequence(int index) const {
  return static_cast<int>(std::count_if(program.begin(), program.begin() + index + 1, [&](Call c) {
    return c.op >= Op::kOpen && c.group == program[index].group;
  }));
}

std::string Plan::ToString() const {
  std::string text = name + ", groups";
  for (const std::vector<int>& ranks : groups) text += " [" + FormatRuns(ranks) + "]";
  return text + ", " + std::string(kTroubleNames[static_cast<int>(trouble)]) + " (rank " +
         std::to_string(culprit) + ", call " + std::to_string(site) + ")";
}

Plan MakePlan(std::string name, Schedule& schedule) {
  Plan plan{.name = std::move(name)};
  const int last = static_cast<int>(Trouble::kChaos);
  const int drawn = schedule.Between(-3, last + 3);  // The two ends are the most common.
  plan.trouble = static_cast<Trouble>(std::clamp(drawn, 0, last));
  const int least = plan.trouble == Trouble::kWrongMembers ? 3 : 2;
  plan.world_size = schedule.Between(least, 6);
  plan.latency_ms = schedule.OneIn(2) ? 1 : 30;
  MakeGroups(plan, least, schedule);

  const int groups = static_cast<int>(plan.groups.size());
  plan.program = {{Op::kSetKey}, {Op::kGetKey}};
  const int first_open = static_cast<int>(plan.program.size());
  for (int group = 1; group < groups; ++group) plan.program.push_back({Op::kOpen, group});
  for (int group = 0; group < groups; ++group) plan.program.push_back({Op::kDeclare, group});
  const auto add_calls = [&] {
    for (int count = schedule.Between(0, 6); count > 0; --count) {
      const int op = schedule.Between(static_cast<int>(Op::kDeclare), static_cast<int>(Op::kStep));
      plan.program.push_back({static_cast<Op>(op), schedule.Between(0, groups - 1)});
    }
  };
  add_calls();
  // Two calls in groups that share at least two ranks, so that swapping them is a deadlock.
  plan.site = static_cast<int>(plan.program.size());
  const int group = schedule.Between(0, 1);
  plan.program.push_back({OpFor(plan.trouble), group});
  plan.program.push_back({Op::kSum, 1 - group});
  add_calls();
  plan.program.push_back({Op::kBarrier});

  if (plan.trouble == Trouble::kWrongMembers) plan.site = first_open;
  plan.culprit = plan.groups[1][schedule.Bits() % plan.groups[1].size()];
  return plan;
}

int64_t Input(const Plan& plan, int formation, int index, int rank) {
  uint64_t hash = 0;
  for (const int part : {int{plan.name.back()}, formation, index, rank}) hash = Mix(hash + part);
  return 512 + static_cast<int64_t>(hash % 512);
}

}  // namespace gradcoord::sim
