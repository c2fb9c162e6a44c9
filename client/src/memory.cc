#include "gradcoord/client/memory.h"

#include <algorithm>

#include "gradcoord/core/limits.h"

namespace gradcoord::client {

void Memory::AddResult(const Call& call, const v1::Result& result) {
  const v1::Contribution& contribution = call->contribution();
  const std::string& name = contribution.round().group();
  ending_ = ending_ || result.ending();
  if (!name.empty() && !groups_.contains(name)) {
    // A group that did not open, and raised no alarm, was never made.
    if (!contribution.has_open_group() || result.has_error()) return;
  }
  Group& group = groups_[name];
  if (contribution.has_open_group()) {
    if (group.opening) return;
    group.opening = call;
  }
  // These end an epoch, never a round, and each coordinator may word them anew.
  const v1::ErrorKind kind = result.error().kind();
  if (kind == v1::ERROR_KIND_MEMBERSHIP_CHANGED || kind == v1::ERROR_KIND_STALL) return;
  // After a failure an error says nothing new, and must not push out what others may need.
  if (result.has_error() && (group.failure || failure_) &&
      result.error().message() == (group.failure ? group.failure : failure_)->message()) {
    return;
  }
  // Every member has entered a round that succeeds, and so has all earlier results.
  if (!result.has_error()) group.results.clear();
  group.results.push_back(result);
  if (group.results.size() > limits::kRetainedRounds + 1) group.results.pop_front();

  if (result.has_declared()) {
    group.layouts.push_back({result.declared().layout(), call});
    // One more than the coordinator keeps, because a peer may be a round behind.
    if (group.layouts.size() > limits::kLayouts + 1) group.layouts.pop_front();
  } else if (contribution.has_step()) {
    const auto used = std::find_if(group.layouts.rbegin(), group.layouts.rend(),
                                   [&](auto& l) { return l.id == contribution.step().layout(); });
    if (used != group.layouts.rend()) {
      group.layouts.splice(group.layouts.end(), group.layouts, std::next(used).base());
    }
  }
}

void Memory::AddKey(const Call& call) { keys_.emplace(call->key_request().key(), call); }

void Memory::AddAlarm(const v1::Alarm& alarm) {
  if (alarm.scope() == v1::Alarm::SCOPE_ROUND) return;
  std::optional<v1::Error>& failure =
      alarm.scope() == v1::Alarm::SCOPE_GROUP ? groups_[alarm.round().group()].failure : failure_;
  if (!failure) failure = alarm.error();
}

v1::Memory Memory::Recall(const Call& pending) const {
  v1::Memory memory;
  for (const auto& [name, group] : groups_) {
    v1::Memory::Group& out = *memory.add_groups();
    out.set_name(name);
    if (group.opening) *out.mutable_ranks() = group.opening->contribution().open_group().ranks();
    out.mutable_results()->Assign(group.results.begin(), group.results.end());
    if (group.failure) *out.mutable_failure() = *group.failure;
    if (group.failure || failure_) continue;  // No step can use them now.
    for (const Layout& layout : group.layouts) {
      v1::Memory::Layout& entry = *out.add_layouts();
      entry.set_id(layout.id);
      *entry.mutable_declare() = layout.declare->contribution().declare();
    }
  }
  for (const auto& [key, call] : keys_) {
    v1::Memory::Key& entry = *memory.add_keys();
    entry.set_key(key);
    entry.set_value(call->key_request().value());
  }
  if (failure_) *memory.mutable_failure() = *failure_;
  if (pending && pending->contribution().has_declare()) {
    *memory.mutable_pending() = pending->contribution();
  }
  memory.set_ending(ending_);
  return memory;
}

}  // namespace gradcoord::client
