// The parts of `gradcoord status` that name a culprit.

#include <algorithm>
#include <ranges>

#include "absl/strings/str_split.h"
#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "gradcoord/observe/job_status.h"
#include "gradcoord/proto/describe.h"
#include "status/text.h"

namespace gradcoord::cli {
namespace {

constexpr int kShownSteps = 5;
constexpr int kShownEpochs = 8;
constexpr size_t kShownStacks = 16;
constexpr size_t kEpochErrorBytes = 160;
constexpr int kShownDigits = 6;

template <typename Items>
auto Last(const Items& items, int most) {
  return std::ranges::subrange(items.begin() + std::max(items.size() - most, 0), items.end());
}

std::string CauseLine(const v1::JobHistory::Cause& cause) {
  const v1::Error& error = cause.error();
  std::string line = "  first cause, in epoch " + std::to_string(cause.epoch());
  if (cause.has_after_step()) line += " after step " + std::to_string(cause.after_step());
  if (error.ranks_size() == 1)
    line += ", on " + proto::NameRank(error.ranks(0), cause.host(), cause.pid());
  return line + ":\n    " + KindWord(error.kind()) + ": " +
         Printable(error.message(), limits::kErrorBytes) + "\n";
}

std::string StepTable(const v1::JobHistory& history) {
  std::vector<Row> rows = {{"STEP", "EPOCH", "LOSS", "NORM"}};
  for (const v1::JobHistory::Step& step : Last(history.steps(), kShownSteps)) {
    rows.push_back({std::to_string(step.number()), std::to_string(step.epoch()),
                    step.has_loss() ? FormatDigits(step.loss(), kShownDigits) : "-",
                    FormatDigits(step.norm(), kShownDigits)});
  }
  return history.steps().empty() ? "" : "\n" + FormatTable(rows, 2);
}

std::string EpochTable(const v1::JobHistory& history) {
  std::vector<Row> rows = {{"EPOCH", "RANKS", "STEPS", "FAILURE"}};
  for (const v1::JobHistory::Epoch& epoch : Last(history.epochs(), kShownEpochs)) {
    const std::string steps =
        std::to_string(epoch.first_step()) + " to " + std::to_string(epoch.last_step());
    rows.push_back(
        {std::to_string(epoch.number()), std::to_string(epoch.world_size()),
         epoch.has_first_step() ? steps : "-",
         epoch.has_failure() ? Printable(epoch.failure().message(), kEpochErrorBytes) : "-"});
  }
  return history.epochs_size() < 2 ? "" : "\n" + FormatTable(rows, 2);
}

}  // namespace

std::string FormatAge(int64_t milliseconds) {
  constexpr int64_t kMinute = 60;
  constexpr int64_t kHour = 3600;
  const int64_t seconds = milliseconds / 1000;
  return seconds < 2 * kMinute ? std::to_string(seconds) + " s"
         : seconds < 2 * kHour ? std::to_string(seconds / kMinute) + " min"
                               : std::to_string(seconds / kHour) + " h";
}

std::string TroubleReport(const v1::JobStatus& job) {
  const v1::JobHistory& history = job.history();
  const bool has_ended = job.state() == v1::JobStatus::STATE_ENDED;
  std::string out;
  if (has_ended)
    out +=
        "  " + observe::WordOf(history.outcome()) + ", " + FormatAge(job.ended_ms_ago()) + " ago\n";
  const std::string& cause = history.cause().error().message();
  const auto shows_it = [&](const auto& each) { return each.failure().message() == cause; };
  if (history.has_cause() && !shows_it(job) && std::ranges::none_of(job.groups(), shows_it)) {
    out += CauseLine(history.cause());
  }
  if (job.has_hold_up()) {
    out += job.hold_up().is_hang() ? "  hang: " : "  wait: ";
    out += Printable(job.hold_up().message(), limits::kErrorBytes) + "\n";
  }
  if (job.has_straggler()) {
    out += "  " + proto::DescribeStraggler(job.straggler()) + "\n";
  } else if (history.has_straggler()) {
    out += "  earlier, in epoch " + std::to_string(history.straggler().epoch()) + ": " +
           proto::DescribeStraggler(history.straggler()) + "\n";
  }
  if (!history.nonfinite().empty()) {
    out += "  " + FormatCount(static_cast<int64_t>(history.nonfinite_steps()), "step") +
           " not finite:\n";
    out += "    " + proto::DescribeNonfinite(history.nonfinite(0)) + "\n";
    if (history.nonfinite_size() > 1)
      out += "    " + proto::DescribeNonfinite(*history.nonfinite().rbegin()) + "\n";
  }
  for (int i = 0; i < job.drained_hosts_size(); ++i) {
    out += (i == 0 ? "  drained hosts: " : ", ") + Quote(job.drained_hosts(i));
  }
  return job.drained_hosts().empty() ? out : out + "\n";
}

std::string HistoryReport(const v1::JobStatus& job) {
  return StepTable(job.history()) + EpochTable(job.history());
}

// The rarest come first, since those are the odd ones.
std::string StacksReport(const v1::JobStatus& job) {
  std::vector<const v1::JobStatus::Stack*> stacks;
  for (const v1::JobStatus::Stack& stack : job.stacks()) stacks.push_back(&stack);
  std::ranges::stable_sort(stacks, {}, &v1::JobStatus::Stack::ranks_size);
  std::string out;
  for (const v1::JobStatus::Stack* stack : stacks | std::views::take(kShownStacks)) {
    const std::string ranks = FormatRanks(observe::Span(stack->ranks()));
    out += stack->frames().empty() ? "\n  no Python stack on " + ranks + "\n"
                                   : "\n  the stack of " + ranks + ", innermost call first:\n";
    for (const auto frame : absl::StrSplit(stack->frames(), '\n', absl::SkipEmpty())) {
      out += "    " + Printable(std::string(frame), limits::kReasonBytes) + "\n";
    }
  }
  if (stacks.size() <= kShownStacks) return out;
  return out + "\n  --json lists " + std::to_string(stacks.size() - kShownStacks) +
         " more stacks.\n";
}

}  // namespace gradcoord::cli
