#include "page/findings.h"

#include <algorithm>
#include <array>
#include <ranges>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "gradcoord/core/text.h"
#include "gradcoord/proto/describe.h"
#include "page/sections.h"
#include "page/work.h"

namespace gradcoord::observe {
namespace {

using Level = Finding::Level;

constexpr std::chrono::seconds kLongWait(10);
constexpr std::chrono::minutes kLongIdle(10);
constexpr size_t kSummaryBytes = 200;
constexpr size_t kShownStacks = 3;
constexpr size_t kShownFrames = 12;

std::string Sentence(std::string text) {
  text[0] = absl::ascii_toupper(text[0]);
  return text + ".";
}

// The coordinator has those of ranks that hang.
Html Stacks(const v1::JobStatus& job) {
  Html out;
  bool is_cut = std::cmp_greater(job.stacks_size(), kShownStacks);
  for (const v1::JobStatus::Stack& stack : job.stacks() | std::views::take(kShownStacks)) {
    const std::vector<std::string> frames = absl::StrSplit(stack.frames(), '\n');
    is_cut = is_cut || frames.size() > kShownFrames;
    Html lines;
    for (const std::string& frame : frames | std::views::take(kShownFrames)) {
      lines.Add("<li class='name'>{}</li>", frame);
    }
    out.Add(
        "<p class='detail name'>The stack of {}, innermost call first:</p>"
        "<ul class='stack'>{}</ul>",
        NameRanks(job, Span(stack.ranks())), lines);
  }
  if (is_cut) out.Add("<p class='detail'><code>gradcoord status --stacks</code> has the rest.</p>");
  return out;
}

Html CauseEvidence(const v1::JobStatus& job) {
  const v1::JobHistory::Cause& cause = job.history().cause();
  const v1::Error& error = cause.error();
  std::string text = "This was the first cause: in epoch " + std::to_string(cause.epoch());
  if (cause.has_after_step()) text += ", after step " + Grouped(cause.after_step());
  if (error.ranks_size() == 1) {
    text += ", on " + proto::NameRank(error.ranks(0), cause.host(), cause.pid());
  }
  if (cause.is_symptom())
    text += ". That rank only saw its engine fail, so another may be at fault";
  return Html("<p class='detail name'>{}.</p>{}", text, Stacks(job));
}

Finding Cause(const v1::JobStatus& job, Level level, std::string word) {
  return {level, std::move(word), job.history().cause().error().message(), CauseEvidence};
}

// `, in step 6, in phase "data"`, or nothing if it does not say.
std::string Where(const v1::MemberStatus* member) {
  if (member == nullptr || !Reports(*member)) return "";
  return (member->has_step() ? ", in step " + Grouped(member->step()) : "") + ", in phase " +
         Quote(proto::PhaseWord(member->phase()));
}

Finding HoldUp(const v1::JobStatus& job) {
  const v1::JobStatus::HoldUp& hold_up = job.hold_up();
  const bool works = !hold_up.is_hang() && 2 * hold_up.hung_ms() < hold_up.age_ms();
  Finding finding{works ? Level::kCalm : Level::kWatch, "waiting", hold_up.message()};
  if (hold_up.is_hang()) finding = {Level::kBad, "hang", hold_up.message(), Stacks};
  if (hold_up.behind().empty()) return finding;

  const int rank = hold_up.behind(0);
  const v1::MemberStatus* member = FindMember(job, rank);
  const std::string where = Where(member);
  const bool is_alone = hold_up.behind_size() == 1;
  const std::string waited = Sentence(
      FormatRanks(Span(hold_up.waiting())) + (hold_up.waiting_size() == 1 ? " has" : " have") +
      " waited " + Lasting(Milliseconds(hold_up.age_ms())) + " for " +
      (is_alone ? "it" : FormatRanks(Span(hold_up.behind()))));
  const std::string doing = works ? " is still working"
                            : where.empty()
                                ? " has not come, and does not report where it is"
                                : " has not moved for " + Lasting(Milliseconds(hold_up.hung_ms()));
  const std::string who = member != nullptr ? proto::NameRank(rank, member->host(), member->pid())
                                            : FormatRanks({&rank, 1});
  finding.detail = Sentence(who + doing + where) + " " + waited + (works ? " It is no hang." : "");
  return finding;
}

// Why it takes no steps just now, if there is a reason.
void AddStandstill(const JobView& job, WallTime now, Findings& findings) {
  const v1::JobStatus& status = job.status;
  if (status.state() != v1::JobStatus::STATE_RUNNING) {
    const std::string& what = status.waiting_for();
    return findings.push_back({Level::kWatch, WordOf(status.state()),
                               "Waiting for " + (what.empty() ? "its ranks to join" : what) + "."});
  }
  if (status.hold_up().is_hang() || Milliseconds(status.hold_up().age_ms()) >= kLongWait) {
    return findings.push_back(HoldUp(status));
  }
  const auto busy = std::ranges::find_if(status.members(), IsBusy);
  const auto since_round = std::chrono::floor<Time>(now - job.log.last_round);
  if (busy != status.members().end()) {
    if (since_round < kLongWait) return;
    const int rank = busy->rank();
    findings.push_back({Level::kCalm, proto::PhaseWord(busy->phase()),
                        "No round has ended for " + Lasting(since_round) + ". " +
                            Sentence(NameRanks(status, {&rank, 1}) + " is busy" + Where(&*busy))});
  } else if (const Time idle = job.Idle(now); idle >= kLongIdle) {
    findings.push_back({Level::kWatch, "idle",
                        "For " + Lasting(idle) + ", no round has ended and no rank has moved."});
  }
}

// Adds what its history tells, and puts all in order.
Findings Complete(const v1::JobStatus& job, Findings findings) {
  const v1::JobHistory& history = job.history();
  if (!history.nonfinite().empty()) {
    const bool is_recent = job.state() != v1::JobStatus::STATE_ENDED &&
                           std::ranges::any_of(history.steps(), &v1::JobHistory::Step::has_origin);
    findings.push_back({is_recent ? Level::kWatch : Level::kPast, "not finite",
                        Sentence(proto::DescribeNonfinite(*history.nonfinite().rbegin()))});
  }
  if (job.has_straggler()) {
    findings.push_back({Level::kWatch, "straggler",
                        Sentence(proto::DescribeStraggler(job.straggler())), WorkTable});
  } else if (history.has_straggler()) {
    findings.push_back({Level::kPast, "earlier straggler",
                        Sentence("in epoch " + std::to_string(history.straggler().epoch()) + ": " +
                                 proto::DescribeStraggler(history.straggler()))});
  }
  std::ranges::stable_sort(findings, {}, &Finding::level);
  return findings;
}

}  // namespace

const char* Finding::tone() const {
  constexpr std::array kTones = {"bad", "watch", "calm", "good", "none"};
  return kTones[static_cast<size_t>(level)];
}

Findings FindingsOf(const JobView& job, WallTime now) {
  const v1::JobStatus& status = job.status;
  const v1::JobHistory& history = status.history();
  Findings findings = {{Level::kGood, "running"}};
  const auto group = std::ranges::find_if(status.groups(), &v1::GroupStatus::has_failure);
  const bool has_failed =
      status.state() == v1::JobStatus::STATE_FAILED ||
      (status.state() == v1::JobStatus::STATE_RUNNING && group != status.groups().end());
  if (has_failed && history.has_cause()) {
    findings.push_back(Cause(status, Level::kBad, "failed"));
  } else if (has_failed) {
    const bool in_group = group != status.groups().end() && !status.has_failure();
    findings.push_back({Level::kBad, "failed",
                        (in_group ? group->failure() : status.failure()).message(), Stacks});
  } else {
    AddStandstill(job, now, findings);
    if (history.has_cause()) findings.push_back(Cause(status, Level::kPast, "last failure"));
  }
  return Complete(status, std::move(findings));
}

Findings FindingsOfEnded(const v1::JobStatus& job) {
  const v1::JobHistory& history = job.history();
  Finding outcome{Level::kGood, WordOf(history.outcome())};
  if (history.has_cause()) {
    outcome = Cause(job, Level::kBad, outcome.word);
  } else if (history.outcome() == v1::JobHistory::OUTCOME_STOPPED) {
    outcome = {Level::kCalm, outcome.word,
               "Its workers left with the work not done, and nothing had failed."};
  }
  return Complete(job, {outcome});
}

Html Badge(const Findings& findings) {
  return Html("<span class='badge {}'>{}</span>", findings[0].tone(), findings[0].word);
}

Html Summary(const Findings& findings) {
  for (const Finding& finding : findings) {
    if (finding.detail.empty()) continue;
    return Html("<div class='detail'>{}</div>", Printable(finding.detail, kSummaryBytes));
  }
  return {};
}

Html Banners(const Findings& findings, const v1::JobStatus& job) {
  Html out;
  for (const Finding& finding : findings) {
    if (finding.detail.empty()) continue;
    out.Add("<div class='banner finding {}'><b>{}</b><p class='name'>{}</p>{}</div>",
            finding.tone(), finding.word, finding.detail,
            finding.evidence != nullptr ? finding.evidence(job) : Html{});
  }
  return out;
}

}  // namespace gradcoord::observe
