#include "context.h"

#include <algorithm>
#include <chrono>

#include "gradcoord/client/status.h"
#include "gradcoord/core/arguments.h"
#include "gradcoord/core/limits.h"
#include "gradcoord/kernels/threads.h"
#include "gradcoord/proto/convert.h"

namespace gradcoord::worker {

int Context::Threads() const {
  if (threads_override) return *threads_override;
  const v1::Joined joined = connection->joined();
  return kernels::ThreadShare(joined.ranks_on_machine(), joined.ranks_on_host());
}

std::shared_ptr<SpikeHistory> Context::TakeSpikeHistory(const std::string& group, uint64_t epoch) {
  const std::lock_guard lock(groups_mutex);
  Spikes& own = spikes[group];
  if (epoch < own.epoch) return std::make_shared<SpikeHistory>();
  if (std::exchange(own.epoch, epoch) != epoch) own.taken = 0;
  if (own.taken == limits::kLayouts) return std::make_shared<SpikeHistory>();
  if (own.taken == own.histories.size()) own.histories.push_back(std::make_shared<SpikeHistory>());
  return own.histories[own.taken++];
}

void Context::AwaitQueued(std::shared_ptr<QueuedRound> round) const {
  relay->Await(interrupted, std::move(round));
}

// A last step that is cut short is lost on all ranks. But its stream may be stuck for good.
void Context::StopQueued(const std::string& reason, std::shared_ptr<QueuedRound> round) const {
  constexpr std::chrono::milliseconds kPatience = std::chrono::seconds(30);
  relay->Stop(std::min(kPatience, connection->options().timeout), reason, std::move(round));
}

absl::StatusOr<v1::Result> RunRound(const Channel& channel, v1::Contribution contribution,
                                    client::ShardSumSource shard_sums) {
  channel.context->AwaitQueued();
  contribution.mutable_round()->set_group(channel.group);
  contribution.mutable_round()->set_epoch(channel.epoch.value_or(0));
  return channel.context->connection->Round(std::move(contribution), std::move(shard_sums));
}

absl::StatusOr<v1::Result> RunTagged(const Channel& channel, v1::Contribution contribution,
                                     std::string_view tag) {
  if (auto problem = CheckScalars(tag, 0)) {
    return FailRound(channel, ErrorKind::kArgument, *problem);
  }
  contribution.set_tag(std::string(tag));
  return RunRound(channel, std::move(contribution));
}

absl::Status FailRound(const Channel& channel, ErrorKind kind, const std::string& reason,
                       FailureSource source) {
  v1::Contribution contribution;
  proto::SetFailure(contribution, kind, reason, source);
  const absl::Status status = RunRound(channel, std::move(contribution)).status();
  return status.ok() ? MalformedReply("abort") : status;
}

absl::Status MalformedReply(const char* call) {
  return ToStatus({ErrorKind::kUnavailable,
                   std::string("the coordinator's answer to ") + call + " is malformed"});
}

}  // namespace gradcoord::worker
