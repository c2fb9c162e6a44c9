#include "actor.h"

#include <utility>

#include "gradcoord/proto/convert.h"

namespace gradcoord::fuzz {
namespace {

uint64_t ReadCount(Input& input) {
  return input.OneIn(4) ? input.Word() >> input.Below(3) : input.Below(6);
}

void Spoil(Input& input, v1::Memory::Group& group) {
  switch (input.Below(8)) {
    case 0:
      return group.set_name(input.Pick({"", "g", "h"}));
    case 1:
      return group.add_ranks(input.Pick({0, 1, 2, 3, -1}));
    case 2:
      return group.clear_results();
    case 3:
      return group.clear_layouts();
    case 4:
      return group.add_layouts()->set_id(ReadCount(input));
    case 5:
      return group.mutable_failure()->set_kind(static_cast<v1::ErrorKind>(input.Below(12)));
    default: {
      v1::Result& result = *group.add_results();
      result.mutable_round()->set_sequence(ReadCount(input));
      if (input.OneIn(2)) result.mutable_declared()->set_layout(ReadCount(input));
      if (input.OneIn(4)) result.mutable_error()->set_message(std::string(2000, '\x01'));
    }
  }
}

}  // namespace

v1::WorkerMessage Actor::Join(bool resume, std::optional<uint64_t> progress) {
  v1::WorkerMessage message;
  v1::Join& join = *message.mutable_join();
  join.set_job(job);
  join.set_rank(rank);
  join.set_world_size(world_size);
  join.set_min_workers(elastic ? 2 : 0);
  join.set_max_workers(elastic ? 3 : 0);
  join.set_incarnation(incarnation);
  join.set_attempt(++attempts);
  join.set_epoch(epoch);
  join.set_run(run);
  join.set_resume(resume);
  join.set_host("host");
  if (progress) join.set_progress(*progress);
  return message;
}

void Actor::NextRound(const std::string& group, v1::Contribution& contribution) {
  contribution.mutable_round()->set_epoch(epoch);
  contribution.mutable_round()->set_group(group);
  contribution.mutable_round()->set_sequence(++entered[group]);
}

void Actor::ReadContribution(Input& input, v1::Contribution& contribution) {
  const bool strays = input.Below(64) == rank;  // Which may be a deadlock.
  const std::string picked = input.Pick({"", "", "g", "g", "g", "h"});
  const std::string group = strays ? "" : picked;
  const bool by_mistake = input.OneIn(32);
  const bool opens = !group.empty() && entered.contains(group) == by_mistake;
  if (opens) entered[group] = 0;
  NextRound(group, contribution);
  contribution.set_boundary(input.OneIn(2));
  contribution.set_leaving(input.Below(32) == rank);
  if (!opens) return ReadCall(input, {rank, world_size, layouts[group]}, contribution);
  const int left_out = input.Below(16);
  for (int member = 0; member < world_size; ++member) {
    if (member != left_out) contribution.mutable_open_group()->add_ranks(member);
  }
}

v1::WorkerMessage Actor::ReadShardSums(Input& input) {
  v1::WorkerMessage message;
  v1::ShardSums& sums = *message.mutable_shard_sums();
  *sums.mutable_round() = std::exchange(inquiry, std::nullopt).value();
  fuzz::ReadShardSums(input, {rank, world_size, layouts[sums.round().group()]}, sums);
  return message;
}

v1::WorkerMessage Actor::ReadReplay(Input& input) {
  recalled = false;
  v1::Memory known = memory.Recall(last.get());
  while (input.OneIn(6)) {
    const int index = input.Below(known.groups_size() + 1);
    Spoil(input, index < known.groups_size() ? *known.mutable_groups(index) : *known.add_groups());
  }
  if (input.OneIn(32)) known.mutable_failure()->add_ranks(-1);
  v1::WorkerMessage message;
  message.mutable_replay()->set_part(known.SerializeAsString() +
                                     (input.OneIn(16) ? input.Bytes(24) : ""));
  message.mutable_replay()->set_last(!input.OneIn(32));
  return message;
}

void Actor::Receive(const v1::CoordinatorMessage& message) {
  if (message.has_goodbye()) stream.reset();
  if (message.has_inquiry()) inquiry = message.inquiry().round();
  if (message.has_receipt()) receipt = message.receipt().id();
  if (message.has_recall()) recalled = true;
  if (message.has_alarm() && message.alarm().scope() != v1::Alarm::SCOPE_ROUND) {
    memory.AddFailure(message.alarm());
  }
  if (message.has_joined() && message.joined().epoch() != epoch) {
    epoch = message.joined().epoch();
    run = message.joined().run();
    rank = message.joined().rank();
    world_size = message.joined().world_size();
    entered.clear();
    layouts.clear();
    memory = {};
    last = nullptr;
  }
  if (message.has_key_reply() && last && last->key_request().has_value()) {
    memory.AddKey(last->key_request());
  }
  if (!message.has_result()) return;
  const v1::Result& result = message.result();
  if (last && proto::SameRound(result.round(), last->contribution().round())) {
    memory.AddResult(last->contribution(), result);
  }
  if (result.has_declared()) layouts[result.round().group()] = result.declared();
  if (!result.values().values().empty()) sum = result.values().values(0);
}

void Spoil(Input& input, v1::JobRecord& record) {
  v1::JobRecord::Member none;  // A post-mortem need have no members.
  v1::JobRecord::Member& member =
      record.members().empty() ? none : *record.mutable_members(input.Below(record.members_size()));
  switch (input.Below(32)) {
    case 31:
    case 30:
      return member.set_state(static_cast<v1::JobRecord::Member::State>(input.Below(5)));
    case 29:
      return member.set_place(input.Below(3));
    case 28:
      return record.set_epoch(ReadCount(input));
    case 27:
      return record.add_holders()->set_last(input.Pick({0, 2, 3, -1}));
    case 26:
      return record.set_max_workers(input.Pick({0, 1, 3, 65536, -1}));
    case 24: {
      v1::JobHistory& history = *record.mutable_history();
      history.mutable_cause()->mutable_error()->add_ranks(input.Pick({0, 99, -1}));
      history.add_steps()->set_number(static_cast<int64_t>(input.Word() >> 1));
      history.set_nonfinite_steps(input.Word());
      if (input.OneIn(2)) history.clear_epochs();
      return;
    }
    case 23:
      return record.set_ended_unix_time_us(static_cast<int64_t>(input.Word()));
    case 22:
      record.add_drained(input.Below(12));
      return record.add_drained_hosts(input.Pick({"host", "\n"}));
    case 25:
      if (v1::JobRecord patched;
          patched.ParseFromString(record.SerializeAsString() + input.Bytes(24))) {
        record = std::move(patched);
      }
      return;
    default:
      return;
  }
}

}  // namespace gradcoord::fuzz
