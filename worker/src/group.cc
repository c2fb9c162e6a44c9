#include "gradcoord/worker/group.h"

#include <utility>

#include "context.h"
#include "gradcoord/core/arguments.h"
#include "stepper.h"

namespace gradcoord {
namespace {

// Runs a round of `given` values that returns `expected`.
absl::StatusOr<std::vector<double>> ScalarRound(const worker::Channel& channel,
                                                v1::Contribution contribution, std::string_view tag,
                                                size_t given, size_t expected) {
  if (auto problem = CheckScalars(tag, given)) {
    return worker::FailRound(channel, ErrorKind::kArgument, *problem);
  }
  contribution.set_tag(std::string(tag));
  const absl::StatusOr<v1::Result> result = worker::RunRound(channel, std::move(contribution));
  if (!result.ok()) return result.status();
  const auto& values = result->values().values();
  if (static_cast<size_t>(values.size()) != expected) return worker::MalformedReply("a round");
  return std::vector<double>(values.begin(), values.end());
}

// Leaves out a list that ScalarRound will refuse, which could be too long even to copy.
void Fill(std::span<const double> values, google::protobuf::RepeatedField<double>& out) {
  if (!CheckScalars("", values.size())) out.Assign(values.begin(), values.end());
}

}  // namespace

Group::Group(worker::Channel channel, int rank, int world_size)
    : channel_(std::move(channel)), rank_(rank), world_size_(world_size) {}

absl::StatusOr<std::vector<double>> Group::AllReduce(std::span<const double> values,
                                                     Reduction reduction, std::string_view tag) {
  v1::Contribution contribution;
  contribution.mutable_all_reduce()->set_reduction(reduction == Reduction::kSum ? v1::REDUCTION_SUM
                                                   : reduction == Reduction::kMax
                                                       ? v1::REDUCTION_MAX
                                                       : v1::REDUCTION_MIN);
  Fill(values, *contribution.mutable_all_reduce()->mutable_values());
  return ScalarRound(channel_, std::move(contribution), tag, values.size(), values.size());
}

absl::StatusOr<std::vector<std::vector<double>>> Group::AllGather(std::span<const double> values,
                                                                  std::string_view tag) {
  v1::Contribution contribution;
  Fill(values, *contribution.mutable_all_gather()->mutable_values());
  const size_t length = values.size();
  const absl::StatusOr<std::vector<double>> flat =
      ScalarRound(channel_, std::move(contribution), tag, length, length * world_size_);
  if (!flat.ok()) return flat.status();
  std::vector<std::vector<double>> lists(world_size_);
  for (size_t i = 0; i < lists.size(); ++i) {
    lists[i].assign(flat->begin() + i * length, flat->begin() + (i + 1) * length);
  }
  return lists;
}

absl::Status Group::Barrier(std::string_view tag) {
  v1::Contribution contribution;
  contribution.mutable_barrier();
  return ScalarRound(channel_, std::move(contribution), tag, 0, 0).status();
}

absl::StatusOr<Layout> Group::Declare(std::vector<Shard> shards) {
  auto stepper = worker::Stepper::Declare(channel_, std::move(shards));
  if (!stepper.ok()) return stepper.status();
  return Layout(*std::move(stepper));
}

absl::Status Group::Abort(std::string_view reason) {
  return worker::FailRound(channel_, ErrorKind::kArgument,
                           reason.empty() ? "it aborted" : std::string(reason));
}

}  // namespace gradcoord
