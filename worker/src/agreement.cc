#include "gradcoord/worker/agreement.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "gradcoord/core/ranks_by_claim.h"

namespace gradcoord {
namespace {

// Once in an epoch for each key, since a key is set once.
absl::StatusOr<std::string> ShareText(Job& job, int from, std::string_view key,
                                      const std::string& text, std::string_view tag) {
  absl::Status status = job.rank() == from ? job.SetKey(key, text) : absl::OkStatus();
  if (status.ok()) status = job.Barrier(tag);
  if (!status.ok()) return status;
  return job.GetKey(key, std::chrono::minutes(1));
}

}  // namespace

absl::StatusOr<bool> AnyRank(Group& group, bool is_true, std::string_view tag) {
  const auto any = group.AllReduce(std::array{is_true ? 1.0 : 0.0}, Reduction::kMax, tag);
  if (!any.ok()) return any.status();
  return any->front() > 0;
}

absl::Status RefuseTogether(Job& job, std::string_view tag, const std::string& problem) {
  const double own = problem.empty() ? job.world_size() : job.rank();
  const auto first = job.AllReduce(std::array{own}, Reduction::kMin, tag);
  if (!first.ok() || first->front() == job.world_size()) return first.status();
  const auto told = ShareText(job, first->front(), "elastic/refusal", problem, "refusal");
  // The keys go with the first rank that leaves.
  const absl::Status status = told.ok() ? job.Barrier("refused") : told.status();
  return status.ok() ? absl::InvalidArgumentError(*told) : status;
}

absl::Status MatchRankZero(Job& job, const std::string& settings) {
  const auto wanted = ShareText(job, 0, "elastic/settings", settings, "steps");
  if (!wanted.ok()) return wanted.status();
  if (*wanted == settings) return job.Barrier("settings");
  return job.Abort("this worker has " + settings + ", but rank 0 has " + *wanted);
}

absl::StatusOr<std::optional<std::pair<int, int>>> FirstDifference(Group& group,
                                                                   std::span<const double> numbers,
                                                                   std::string_view tag) {
  const auto rows = group.AllGather(numbers, tag);
  if (!rows.ok()) return rows.status();
  for (int index = 0; index < std::ssize(numbers); ++index) {
    for (int member = 1; member < std::ssize(*rows); ++member) {
      if ((*rows)[member][index] != rows->front()[index]) return std::pair(index, member);
    }
  }
  return std::nullopt;
}

absl::Status Lockstep::Enter(bool is_last) {
  absl::Status status = is_agreed_ ? absl::OkStatus() : Compare(is_last ? 1 : 2);
  ++done_;
  return status;
}

absl::Status Lockstep::Leave() {
  if (is_agreed_) {
    return group_.Abort(
        "the window was left before its last microbatch, and other ranks may be waiting in its "
        "collectives. To leave a window early on all ranks, give it an iterator");
  }
  if (done_ > 0) length_ = -1;
  return Compare(0);
}

absl::Status Lockstep::Compare(int left) {
  const auto rows = group_.AllGather(std::array<double, 2>{1.0 * left, 1.0 * length_}, "window");
  if (!rows.ok()) return rows.status();
  is_agreed_ = std::ranges::all_of(*rows, [](const auto& row) { return row[1] >= 0; });
  const auto claim = [&](int member) {
    const auto more = static_cast<int64_t>((*rows)[member][0]);
    if (is_agreed_) return absl::StrCat(static_cast<int64_t>((*rows)[member][1]));
    return more < 2 ? absl::StrCat(done_ + more) : absl::StrCat("more than ", done_ + 1);
  };
  RanksByClaim claims;
  for (int member = 0; member < std::ssize(*rows); ++member) claims.Add(claim(member), member);
  std::vector<RanksByClaim::Entry> sorted = claims.Sorted();
  if (sorted.size() == 1) return absl::OkStatus();
  if (!std::ranges::binary_search(RanksByClaim::AtFault(sorted), group_.rank())) {
    return group_.Barrier();
  }
  const std::string own = claim(group_.rank());
  std::erase_if(sorted, [&](const auto& entry) { return entry.claim == own; });
  return group_.Abort(absl::StrCat(
      "the window's number of microbatches is ", own, " here, but ", sorted.back().claim,
      " on rank ", ranks_[sorted.back().ranks.front()],
      ". Each holds collectives, so all ranks need equally many: pad a short window with "
      "microbatches of weight 0"));
}

}  // namespace gradcoord
