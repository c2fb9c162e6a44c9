#include "status/report.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <vector>

#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "status/table.h"
#include "status/words.h"

namespace gradcoord::cli {
namespace {

using Group = v1::GroupStatus;
using Job = v1::JobStatus;
using Member = v1::MemberStatus;

constexpr int kDetailedJobs = 4;
constexpr int kUncollapsedMembers = 16;
constexpr size_t kNotableMembers = 8;
constexpr size_t kDetailedGroups = 4;
constexpr int kRecentRounds = 5;
constexpr size_t kCellBytes = 48;
constexpr int64_t kNotableSilenceMs = 5000;

std::string Cell(const std::string& text) {
  return text.empty() ? "-" : Printable(text, kCellBytes);
}

std::string Count(uint64_t count, const std::string& noun) {
  return std::to_string(count) + " " + noun + (count == 1 ? "" : "s");
}

std::string Milliseconds(int64_t ms) { return FormatDuration(std::chrono::milliseconds(ms)); }

std::string Microseconds(int64_t us) {
  return us < 10'000 ? std::to_string(us) + " us" : FormatDuration(Time(us));
}

std::string Ranks(const google::protobuf::RepeatedField<int32_t>& ranks) {
  return FormatRanks({ranks.data(), static_cast<size_t>(ranks.size())});
}

std::string Failure(const v1::Error& error) {
  return KindWord(error.kind()) + ": " + Printable(error.message(), limits::kErrorBytes);
}

std::set<int> AwaitedRanks(const Job& job) {
  std::set<int> awaited;
  for (const Group& group : job.groups()) {
    const auto& missing = group.open_round().missing_ranks();
    awaited.insert(missing.begin(), missing.end());
  }
  return awaited;
}

// The members that get a row of their own.
std::set<int> NotableRanks(const Job& job) {
  const std::set<int> awaited = AwaitedRanks(job);
  const bool few = job.members_size() <= kUncollapsedMembers;
  // Where most ranks are still working, being waited on says nothing.
  const bool few_awaited = awaited.size() <= kNotableMembers;
  std::vector<std::tuple<bool, bool, bool, int64_t, int>> ranked;
  for (const Member& member : job.members()) {
    const bool lost =
        member.state() == Member::STATE_LOST || member.state() == Member::STATE_DISCONNECTED;
    const bool silent =
        member.state() != Member::STATE_LEFT && member.silent_ms() >= kNotableSilenceMs;
    const bool late = few_awaited && awaited.contains(member.rank());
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

Row MemberRow(const Member& member) {
  std::string round = "-";
  if (member.last_sequence() != 0) {
    round = std::to_string(member.last_sequence()) + " (" + Cell(member.last_call()) + ")";
    if (!member.last_group().empty()) round += " of group " + Quote(member.last_group());
  }
  return {std::to_string(member.rank()),
          StateWord(member),
          Cell(member.host()),
          std::to_string(member.pid()),
          Milliseconds(member.silent_ms()),
          round};
}

std::string Members(const Job& job) {
  const std::set<int> notable = NotableRanks(job);
  std::vector<Row> rows = {{"RANK", "STATE", "HOST", "PID", "SILENT", "LAST ROUND"}};
  std::map<std::string, std::vector<int>> others;
  for (const Member& member : job.members()) {
    if (notable.contains(member.rank())) {
      rows.push_back(MemberRow(member));
    } else {
      others[StateWord(member)].push_back(member.rank());
    }
  }
  std::string out = notable.empty() ? "" : FormatTable(rows, 2);
  for (const auto& [state, ranks] : others) {
    out += "  " + std::to_string(ranks.size()) + (notable.empty() ? " " : " more ") + state + ": " +
           FormatRanks(ranks) + "\n";
  }
  if (const std::vector<int> absent = AbsentRanks(job); !absent.empty()) {
    out += "  not joined: " + FormatRanks(absent) + "\n";
  }
  return out;
}

std::string Unranked(const Job& job) {
  if (job.unranked().empty()) return "";
  std::string out = "  " + Count(job.unranked_size(), "worker") + " without a rank:";
  const int listed = std::min<int>(job.unranked_size(), kNotableMembers);
  for (int i = 0; i < listed; ++i) {
    const Member& worker = job.unranked(i);
    out +=
        (i == 0 ? " " : ", ") + Cell(worker.host()) + " (pid " + std::to_string(worker.pid()) + ")";
  }
  return out + (listed < job.unranked_size() ? ", ...\n" : "\n");
}

// " (elastic, 2 to 8)".
std::string Bounds(const Job& job) {
  if (job.max_workers() == 0) return "";
  return " (elastic, " + std::to_string(job.min_workers()) + " to " +
         std::to_string(job.max_workers()) + ")";
}

std::string OpenRound(const Group::OpenRound& round) {
  std::string out = "round " + std::to_string(round.sequence()) + " (" + Cell(round.call());
  if (!round.tag().empty()) out += " " + Quote(round.tag());
  return out + "), open for " + Milliseconds(round.age_ms()) + ": " + Ranks(round.waiting_ranks()) +
         (round.waiting_ranks_size() == 1 ? " waits on " : " wait on ") +
         Ranks(round.missing_ranks());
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
                    ok ? "ok" : KindWord(round.error())});
  }
  return FormatTable(rows, 4);
}

// `said` holds the failures that are on the page already.
std::string GroupDetail(const Group& group, std::set<std::string>& said) {
  std::string out = group.name().empty() ? "\n  whole job" : "\n  group " + Quote(group.name());
  out += " (" + Ranks(group.ranks()) + "): " + Count(group.rounds(), "round");
  if (group.has_usually_last_rank() && group.ranks_size() > 1) {
    out += "; usually last: rank " + std::to_string(group.usually_last_rank()) + ", in " +
           std::to_string(group.usually_last_rounds());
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

// Failed groups come first, and then those that have waited longest.
std::string Groups(const Job& job, std::set<std::string>& said) {
  std::vector<std::tuple<bool, int64_t, int>> order;
  for (const Group& group : job.groups()) {
    const int64_t age_ms = group.has_open_round() ? group.open_round().age_ms() : -1;
    order.emplace_back(!group.has_failure(), -age_ms, static_cast<int>(order.size()));
  }
  std::sort(order.begin(), order.end());
  std::string out;
  uint64_t failed = 0;
  uint64_t open = 0;
  for (size_t i = 0; i < order.size(); ++i) {
    const Group& group = job.groups(std::get<int>(order[i]));
    if (i < kDetailedGroups) {
      out += GroupDetail(group, said);
    } else {
      failed += group.has_failure() ? 1 : 0;
      open += group.has_open_round() ? 1 : 0;
    }
  }
  if (order.size() > kDetailedGroups) {
    out += "\n  " + Count(order.size() - kDetailedGroups, "more group") + ": " +
           std::to_string(failed) + " failed, " + std::to_string(open) +
           " with an open round. --json lists them.\n";
  }
  return out;
}

std::string JobDetail(const Job& job) {
  std::string out = "\njob " + Quote(job.name()) + ": " + StateWord(job) + ", epoch " +
                    std::to_string(job.epoch()) + ", " + Count(job.world_size(), "rank") +
                    Bounds(job) + "\n";
  if (!job.waiting_for().empty()) {
    out += "  waiting for " + Printable(job.waiting_for(), limits::kErrorBytes) + "\n";
  }
  std::set<std::string> said;
  if (job.has_failure()) out += "  " + *said.insert(Failure(job.failure())).first + "\n";
  out += Members(job) + Unranked(job);
  out += Groups(job, said);
  if (job.truncated()) out += "\n  Some members or groups were left out; --job NAME shows more.\n";
  return out;
}

Row JobRow(const Job& job) {
  std::string note = "-";
  int64_t longest_ms = -1;
  for (const Group& group : job.groups()) {
    if (group.has_open_round() && group.open_round().age_ms() > longest_ms) {
      longest_ms = group.open_round().age_ms();
      note = "waits on " + Ranks(group.open_round().missing_ranks()) + " for " +
             Milliseconds(longest_ms);
    }
  }
  if (!job.waiting_for().empty()) note = "waiting for " + Cell(job.waiting_for());
  if (const std::vector<int> absent = AbsentRanks(job); !absent.empty()) {
    note = "not joined: " + FormatRanks(absent);
  }
  for (const Group& group : job.groups()) {
    if (group.has_failure()) note = KindWord(group.failure().kind());
  }
  if (job.has_failure()) note = KindWord(job.failure().kind());
  return {Cell(job.name()), StateWord(job), std::to_string(job.epoch()),
          std::to_string(job.world_size()) + Bounds(job), note};
}

std::string Heading(const std::string& address, const v1::StatusReply& reply) {
  std::string out = "gradcoord " + Cell(reply.version()) + " at " + address + ": ";
  const std::string jobs = reply.jobs().empty() ? "no jobs" : Count(reply.jobs_size(), "job");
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

std::string StatusReport(const std::string& address, const v1::StatusReply& reply) {
  std::string out = Heading(address, reply);
  if (reply.jobs_size() <= kDetailedJobs) {
    for (const Job& job : reply.jobs()) out += JobDetail(job);
    return out;
  }
  std::vector<Row> rows = {{"JOB", "STATE", "EPOCH", "RANKS", "NOTE"}};
  for (const Job& job : reply.jobs()) rows.push_back(JobRow(job));
  return out + "\n" + FormatTable(rows, 0) + "\n--job NAME shows a job's members and rounds.\n";
}

}  // namespace gradcoord::cli
