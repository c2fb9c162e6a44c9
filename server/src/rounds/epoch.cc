#include "rounds/epoch.h"

#include <numeric>
#include <utility>

#include "gradcoord/core/arguments.h"
#include "gradcoord/core/text.h"

namespace gradcoord::server {

Epoch::Epoch(Roster roster, const Config& config, Budget& budget)
    : roster_(std::move(roster)), config_(config), budget_(budget), keys_(roster_, budget) {
  std::vector<int> ranks(roster_.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  groups_.try_emplace("", "", std::move(ranks), roster_, budget_, config_.settle);
}

std::optional<Error> Epoch::Restore(const Recovery& recovery, Time now) {
  roster_.turnover.ending = recovery.ending();
  std::optional<Error> unusable;
  for (const auto& [name, recalled] : recovery.groups()) {
    if (!name.empty()) {
      if (recalled.ranks.empty()) continue;
      if (auto error = AddGroup(name, {recalled.ranks.begin(), recalled.ranks.end()})) {
        unusable = error;
        continue;
      }
    }
    Group& group = groups_.at(name);
    if (auto error = group.Restore(recalled)) unusable = error;
    if (recalled.failure) group.Fail(std::make_shared<const Error>(*recalled.failure), now);
  }
  for (const auto& [key, entry] : recovery.keys()) {
    if (auto error = keys_.Set(entry.rank, key, entry.value)) unusable = error;
  }
  return unusable;
}

void Epoch::Contribute(int rank, const v1::Contribution& contribution, Time now) {
  if (auto error = Admit(rank, contribution)) {
    return roster_.Send(rank, ErrorResult(contribution.round(), *error));
  }
  Group& group = groups_.at(contribution.round().group());
  if (roster_.turnover.ending && contribution.boundary() && &group == &world() &&
      contribution.round().sequence() == group.sequence()) {
    Fail(PastTheBoundary(), now);
  }
  group.Contribute(rank, contribution, now);
  FollowUp(now);
}

void Epoch::AddShardSums(int rank, const v1::ShardSums& sums, Time now) {
  const auto found = groups_.find(sums.round().group());
  if (found == groups_.end() || !found->second.Has(rank)) return;
  found->second.AddShardSums(rank, sums, now);
  FollowUp(now);
}

void Epoch::Leave(int rank, Time now) {
  for (auto& [name, group] : groups_) {
    if (group.Has(rank)) group.OnLeave(rank, now);
  }
  FollowUp(now);
}

void Epoch::Attach(int rank, StreamId stream) {
  roster_[rank].stream = stream;
  for (auto& [name, group] : groups_) {
    if (!group.Has(rank)) continue;
    group.RepeatAlarms(rank);
    if (group.failure() != nullptr && group.failure() != failure()) {
      roster_.Send(rank, group.Alarm(v1::Alarm::SCOPE_GROUP, 0, *group.failure()));
    }
  }
  if (failure_) roster_.Send(rank, world().Alarm(v1::Alarm::SCOPE_EPOCH, 0, *failure_));
}

std::vector<int> Epoch::Tick(Time now) {
  if (failure_) return {};
  for (auto& [name, group] : groups_) group.Tick(now);
  FollowUp(now);
  std::optional<StallWatch::Failure> stall = failure_ ? std::nullopt : stalls_.Tick(groups_, now);
  if (!stall) return {};
  Fail(std::move(stall->error), now);
  return std::move(stall->hung);
}

void Epoch::Fail(Error error, Time now) {
  if (failure_) return;
  roster_.ReportFailure(error);
  roster_.history.OnEpochFailed(error);
  failure_ = std::make_shared<const Error>(std::move(error));
  const Message alarm = world().Alarm(v1::Alarm::SCOPE_EPOCH, 0, *failure_);
  for (int rank = 0; rank < roster_.size(); ++rank) roster_.Send(rank, alarm);
  for (auto& [name, group] : groups_) group.Fail(failure_, now);
  ReleaseKeyWaiters();
}

void Epoch::ReportGroups(Time now, size_t& room, v1::JobStatus& status) const {
  for (const auto& [name, group] : groups_) {
    if (room == 0) return status.set_truncated(true);
    v1::GroupStatus& report = *status.add_groups();
    group.Report(now, report);
    room -= std::min(room, report.ByteSizeLong());
  }
}

void Epoch::ReportProgress(bool all_stacks, Time now, size_t& room, v1::JobStatus& status) const {
  if (auto straggler = roster_.Straggler()) *status.mutable_straggler() = *std::move(straggler);
  if (!failure_) stalls_.Report(groups_, now, status);
  stalls_.ReportStacks(all_stacks, room, status);
}

std::optional<Error> Epoch::Admit(int rank, const v1::Contribution& contribution) {
  const std::string& name = contribution.round().group();
  const auto found = groups_.find(name);
  Group* group = found == groups_.end() ? nullptr : &found->second;
  const auto refuse = [&](ErrorKind kind, const std::string& problem) {
    return Error{kind,
                 roster_.Name(rank) + " cannot use group " + Quote(name) + " of job " +
                     Quote(roster_.job()) + ": " + problem + ".",
                 {rank}};
  };
  const bool member = group != nullptr && group->Has(rank);
  if (!member && group != nullptr && group->failure() != nullptr) return *group->failure();
  if (!member && failure_) return *failure_;
  if (!contribution.has_open_group()) {
    // While it opens, a group's members can still change, which no other call allows for.
    if (member && (!group->opening() || group->failure() != nullptr)) return std::nullopt;
    return refuse(ErrorKind::kOrder, "it has not opened that group in this epoch");
  }

  const auto& listed = contribution.open_group().ranks();
  const std::span<const int> ranks(listed.data(), listed.size());
  if (auto problem = CheckGroup(name, ranks, rank, roster_.size())) {
    return refuse(ErrorKind::kArgument, *problem);
  }
  if (contribution.round().sequence() != 1) {
    return refuse(ErrorKind::kOrder, "a group is opened in its first round");
  }
  if (group != nullptr && (!group->opening() || group->failure() != nullptr)) {
    if (member) return std::nullopt;
    return refuse(ErrorKind::kOrder, "it gave " + FormatRanks(ranks) + ", but " +
                                         FormatRanks(group->ranks()) +
                                         " already have that name. Give each group its own");
  }
  std::optional<Error> error;
  if (group == nullptr) {
    error = AddGroup(name, {ranks.begin(), ranks.end()});
  } else if (!member || ranks.size() != group->ranks().size()) {
    error = budget_.CheckRoom(Group::BytesFor(ranks.size()));
  }
  if (error) return refuse(ErrorKind::kArgument, error->message);
  if (group != nullptr) group->Admit(ranks);
  return std::nullopt;
}

std::optional<Error> Epoch::AddGroup(const std::string& name, const std::vector<int>& ranks) {
  if (auto error = budget_.CheckRoom(Group::BytesFor(ranks.size()))) return error;
  if (groups_.size() > kMaxGroups) {
    return ArgumentError("the limit is " + std::to_string(kMaxGroups) + " groups in an epoch");
  }
  groups_.try_emplace(name, name, ranks, roster_, budget_, config_.settle);
  return std::nullopt;
}

Error Epoch::PastTheBoundary() const {
  const std::vector<int>& leaving = roster_.turnover.leaving;
  return {ErrorKind::kMembershipChanged,
          "epoch " + std::to_string(roster_.epoch()) + " of job " + Quote(roster_.job()) +
              " ended with its last step: " +
              (leaving.empty() ? "its members change" : roster_.Name(leaving) + " asked to leave") +
              ". Call rejoin.",
          leaving};
}

void Epoch::FollowUp(Time now) {
  if (auto error = std::exchange(roster_.turnover.failure, std::nullopt)) {
    Fail(*std::move(error), now);
  }
  ReleaseKeyWaiters();
}

// The keys belong to the group of all ranks. After a failure there, one may never be set.
void Epoch::ReleaseKeyWaiters() {
  const bool round_ended = std::exchange(world_sequence_, world().sequence()) != world().sequence();
  if (round_ended || world().failure() != nullptr) keys_.FailWaits(world());
}

}  // namespace gradcoord::server
