#include <algorithm>
#include <map>
#include <numeric>
#include <ranges>
#include <set>
#include <span>
#include <tuple>
#include <vector>

#include "absl/strings/str_format.h"
#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "gradcoord/observe/job_status.h"
#include "gradcoord/proto/describe.h"
#include "status/text.h"

namespace gradcoord::cli {
namespace {

using Group = v1::GroupStatus;
using Job = v1::JobStatus;
using Member = v1::MemberStatus;
using observe::WordOf;

constexpr int kDetailedJobs = 4;
constexpr int kUncollapsedMembers = 16;
constexpr size_t kNotableMembers = 8;
constexpr int kListedEnded = 10;
constexpr size_t kDetailedGroups = 4;
constexpr int kRecentRounds = 5;
constexpr size_t kCellBytes = 48;
constexpr size_t kGap = 2;  // Between columns.
constexpr int64_t kNotableSilenceMs = 5000;

// In characters, since a UTF-8 continuation byte takes no column.
size_t Width(const std::string& text) {
  return std::count_if(text.begin(), text.end(), [](char c) { return (c & 0xc0) != 0x80; });
}

std::string Cell(const std::string& text) {
  return text.empty() ? "-" : Printable(text, kCellBytes);
}

std::string Milliseconds(int64_t ms) { return FormatDuration(std::chrono::milliseconds(ms)); }

std::string Microseconds(int64_t us) {
  return us < 10'000 ? std::to_string(us) + " us" : FormatDuration(Time(us));
}

std::string Ranks(const google::protobuf::RepeatedField<int32_t>& ranks) {
  return FormatRanks(observe::Span(ranks));
}

std::string Failure(const v1::Error& error) {
  return KindWord(error.kind()) + ": " + Printable(error.message(), limits::kErrorBytes);
}

// The members that get a row of their own.
std::set<int> NotableRanks(const Job& job) {
  const std::set<int> awaited = observe::AwaitedRanks(job);
  const bool few = job.members_size() <= kUncollapsedMembers;
  // Where most ranks are still working, being waited on says nothing.
  const bool few_awaited = awaited.size() <= kNotableMembers;
  std::vector<std::tuple<bool, bool, bool, int64_t, int>> ranked;
  for (const Member& member : job.members()) {
    const bool lost =
        member.state() == Member::STATE_LOST || member.state() == Member::STATE_DISCONNECTED;
    const bool silent =
        member.state() != Member::STATE_LEFT && member.silent_ms() >= kNotableSilenceMs;
    const bool late = (few_awaited && awaited.contains(member.rank())) || member.drained() ||
                      (job.has_straggler() && job.straggler().rank() == member.rank());
    if (few || lost || late || silent) {
      ranked.emplace_back(!lost, !late, !silent, -member.silent_ms(), member.rank());
    }
  }
  std::sort(ranked.begin(), ranked.end());
  if (!few && ranked.size() > kNotableMembers) ranked.resize(kNotableMembers);
  std::set<int> notable;
  for (const auto& entry : ranked) notable.insert(std::get<int>(entry));
  return notable;
}

Row MemberRow(const Member& member, bool with_progress) {
  std::string round = "-";
  if (member.last_sequence() != 0) {
    round = std::to_string(member.last_sequence()) + " (" + Cell(member.last_call()) + ")";
    if (!member.last_group().empty()) round += " of group " + Quote(member.last_group());
  }
  Row row = {std::to_string(member.rank()),
             WordOf(member.state()) + (member.drained() ? ", drained" : ""),
             Cell(member.host()),
             std::to_string(member.pid()),
             Milliseconds(member.silent_ms()),
             round};
  if (!with_progress) return row;
  const bool reports = member.phase() != v1::PHASE_UNSPECIFIED;
  const auto& work = member.work_us();
  row.insert(
      row.end(),
      {member.has_step() ? std::to_string(member.step()) : "-",
       reports ? proto::PhaseWord(member.phase()) + ", " + Milliseconds(member.phase_ms()) : "-",
       work.empty() ? "-" : Microseconds(std::reduce(work.begin(), work.end()))});
  return row;
}

std::string Members(const Job& job) {
  const std::set<int> notable = NotableRanks(job);
  std::vector<Row> rows = {{"RANK", "STATE", "HOST", "PID", "SILENT", "LAST ROUND"}};
  const bool with_progress = std::ranges::any_of(
      job.members(), [](const Member& member) { return member.phase() != v1::PHASE_UNSPECIFIED; });
  if (with_progress) rows[0].insert(rows[0].end(), {"STEP", "PHASE", "WORK A STEP"});
  std::map<std::string, std::vector<int>> others;
  for (const Member& member : job.members()) {
    if (notable.contains(member.rank())) {
      rows.push_back(MemberRow(member, with_progress));
    } else {
      others[WordOf(member.state())].push_back(member.rank());
    }
  }
  std::string out = notable.empty() ? "" : FormatTable(rows, 2);
  for (const auto& [state, ranks] : others) {
    out += absl::StrFormat("  %d%s %s: %s\n", ranks.size(), notable.empty() ? "" : " more", state,
                           FormatRanks(ranks));
  }
  if (const std::vector<int> absent = AbsentRanks(job); !absent.empty()) {
    out += "  not joined: " + FormatRanks(absent) + "\n";
  }
  return out;
}

std::string Unranked(const Job& job) {
  if (job.unranked().empty()) return "";
  std::string out = "  " + FormatCount(job.unranked_size(), "worker") + " without a rank:";
  const int listed = std::min<int>(job.unranked_size(), kNotableMembers);
  for (int i = 0; i < listed; ++i) {
    const Member& worker = job.unranked(i);
    out += absl::StrFormat("%s %s (pid %d%s)", i == 0 ? "" : ",", Cell(worker.host()), worker.pid(),
                           worker.drained() ? ", drained" : "");
  }
  return out + (listed < job.unranked_size() ? ", ...\n" : "\n");
}

// " (elastic, 2 to 8)".
std::string Bounds(const Job& job) {
  if (job.max_workers() == 0) return "";
  return absl::StrFormat(" (elastic, %d to %d)", job.min_workers(), job.max_workers());
}

std::string OpenRound(const Group::OpenRound& round) {
  return absl::StrFormat("round %d (%s%s), open for %s: %s %s on %s", round.sequence(),
                         Cell(round.call()), round.tag().empty() ? "" : " " + Quote(round.tag()),
                         Milliseconds(round.age_ms()), Ranks(round.waiting_ranks()),
                         round.waiting_ranks_size() == 1 ? "waits" : "wait",
                         Ranks(round.missing_ranks()));
}

std::string RecentRounds(const Group& group) {
  const int size = group.recent_rounds_size();
  if (size == 0) return "";
  std::vector<Row> rows = {{"ROUND", "CALL", "TAG", "TOOK", "LAST RANK", "RESULT"}};
  for (int i = std::max(0, size - kRecentRounds); i < size; ++i) {
    const Group::PastRound& round = group.recent_rounds(i);
    const bool ok = round.error() == v1::ERROR_KIND_UNSPECIFIED;
    rows.push_back({std::to_string(round.sequence()), Cell(round.call()), Cell(round.tag()),
                    Microseconds(round.duration_us()), std::to_string(round.last_rank()),
                    !ok                 ? KindWord(round.error())
                    : round.nonfinite() ? "not finite"
                                        : "ok"});
  }
  return FormatTable(rows, 4);
}

// `said` holds the failures that are on the page already.
std::string GroupDetail(const Group& group, std::set<std::string>& said) {
  std::string out = group.name().empty() ? "\n  whole job" : "\n  group " + Quote(group.name());
  out += " (" + Ranks(group.ranks()) + "): " + FormatCount(group.rounds(), "round");
  if (group.has_usually_last_rank() && group.ranks_size() > 1) {
    out += absl::StrFormat("; usually last: rank %d, in %d", group.usually_last_rank(),
                           group.usually_last_rounds());
  }
  out += "\n";
  if (group.has_failure()) {
    const std::string failure = Failure(group.failure());
    const bool repeated = !said.insert(failure).second;
    out += "    " + (repeated ? KindWord(group.failure().kind()) + ", as above" : failure) + "\n";
  }
  if (group.has_open_round()) out += "    " + OpenRound(group.open_round()) + "\n";
  return out + RecentRounds(group);
}

std::string Groups(const Job& job, std::set<std::string>& said) {
  const std::vector<const Group*> groups = observe::GroupsByUrgency(job, /*unit_ms=*/1);
  const size_t shown = std::min(groups.size(), kDetailedGroups);
  std::string out;
  for (size_t i = 0; i < shown; ++i) out += GroupDetail(*groups[i], said);
  const auto rest = std::span(groups).subspan(shown);
  if (rest.empty()) return out;
  return out + absl::StrFormat("\n  %s: %d failed, %d with an open round. --json lists them.\n",
                               FormatCount(rest.size(), "more group"),
                               std::ranges::count_if(rest, &Group::has_failure),
                               std::ranges::count_if(rest, &Group::has_open_round));
}

std::string JobDetail(const Job& job) {
  std::string out =
      absl::StrFormat("\njob %s: %s, epoch %d, %s%s\n", Quote(job.name()), WordOf(job.state()),
                      job.epoch(), FormatCount(job.world_size(), "rank"), Bounds(job));
  if (!job.waiting_for().empty()) {
    out += "  waiting for " + Printable(job.waiting_for(), limits::kErrorBytes) + "\n";
  }
  std::set<std::string> said;
  if (job.has_failure()) out += "  " + *said.insert(Failure(job.failure())).first + "\n";
  out += TroubleReport(job) + Members(job) + Unranked(job);
  out += Groups(job, said) + HistoryReport(job) + StacksReport(job);
  if (job.truncated()) out += "\n  Some members or groups were left out; --job NAME shows more.\n";
  return out;
}

// The worst that can be said of it.
std::string Note(const Job& job) {
  if (job.has_failure()) return KindWord(job.failure().kind());
  for (const Group& group : job.groups()) {
    if (group.has_failure()) return KindWord(group.failure().kind());
  }
  const std::vector<int> absent = AbsentRanks(job);
  if (!absent.empty()) return "not joined: " + FormatRanks(absent);
  if (!job.waiting_for().empty()) return "waiting for " + Cell(job.waiting_for());
  if (job.hold_up().is_hang()) {
    return job.hold_up().behind().empty() ? "hangs" : "hangs on " + Ranks(job.hold_up().behind());
  }
  const auto& steps = job.history().steps();
  if (!steps.empty() && steps.rbegin()->has_origin()) {
    return "not finite, from " + Ranks(steps.rbegin()->origin().ranks());
  }
  if (job.has_straggler()) return "rank " + std::to_string(job.straggler().rank()) + " is slow";
  const Group::OpenRound* round = observe::OldestRound(job);
  if (round == nullptr) return "-";
  return "waits on " + Ranks(round->missing_ranks()) + " for " + Milliseconds(round->age_ms());
}

std::string Ended(const v1::StatusReply& reply) {
  if (reply.ended().empty()) return "";
  std::vector<Row> rows = {{"ENDED JOB", "OUTCOME", "AGO", "LAST STEP", "CAUSE"}};
  for (const Job& job : reply.ended() | std::views::take(kListedEnded)) {
    const v1::JobHistory& history = job.history();
    const v1::Error& cause = history.cause().error();
    const std::string who = cause.ranks().empty() ? "" : ", " + Ranks(cause.ranks());
    rows.push_back(
        {Cell(job.name()), WordOf(history.outcome()), FormatAge(job.ended_ms_ago()),
         history.steps().empty() ? "-" : std::to_string(history.steps().rbegin()->number()),
         history.has_cause() ? KindWord(cause.kind()) + who : "-"});
  }
  const int more = reply.ended_size() - kListedEnded;
  return "\n" + FormatTable(rows, 0) +
         (more > 0 ? "--json lists " + std::to_string(more) + " more.\n" : "");
}

std::string Heading(const std::string& address, const v1::StatusReply& reply) {
  std::string out = "gradcoord " + Cell(reply.version()) + " at " + address + ": ";
  const std::string jobs = reply.jobs().empty() ? "no jobs" : FormatCount(reply.jobs_size(), "job");
  out += reply.standby() ? "a standby" : jobs;
  if (!reply.leader().empty()) {
    out += "; " + Printable(reply.leader(), limits::kReasonBytes) + " leads term " +
           std::to_string(reply.leadership().term());
  } else if (reply.standby()) {
    out += "; no coordinator leads";
  }
  if (reply.store_error().empty()) return out + "\n";
  return out + "\nthe store is failing: " + Printable(reply.store_error(), limits::kErrorBytes) +
         "\n";
}

}  // namespace

std::string FormatTable(const std::vector<Row>& rows, size_t indent) {
  std::vector<size_t> widths(rows[0].size());
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], Width(row[i]));
  }
  std::string out;
  for (const Row& row : rows) {
    size_t padding = indent;
    for (size_t i = 0; i < row.size(); ++i) {
      out.append(padding, ' ').append(row[i]);
      padding = widths[i] - Width(row[i]) + kGap;
    }
    out += '\n';
  }
  return out;
}

std::string StatusReport(const std::string& address, const v1::StatusReply& reply) {
  std::string out = Heading(address, reply);
  if (reply.jobs_size() <= kDetailedJobs) {
    for (const Job& job : reply.jobs()) out += JobDetail(job);
    return out + Ended(reply);
  }
  std::vector<Row> rows = {{"JOB", "STATE", "EPOCH", "RANKS", "NOTE"}};
  for (const Job& job : reply.jobs()) {
    rows.push_back({Cell(job.name()), WordOf(job.state()), std::to_string(job.epoch()),
                    std::to_string(job.world_size()) + Bounds(job), Note(job)});
  }
  return out + "\n" + FormatTable(rows, 0) + "\n--job NAME shows a job's members and rounds.\n" +
         Ended(reply);
}

}  // namespace gradcoord::cli
