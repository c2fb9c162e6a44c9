#include "gradcoord/client/memory.h"

#include <algorithm>

#include "gradcoord/core/limits.h"

namespace gradcoord::client {

void Memory::AddResult(const v1::Contribution& contribution, const v1::Result& result) {
  const std::string& name = contribution.round().group();
  ending_ = ending_ || result.ending();
  if (!name.empty() && !groups_.contains(name)) {
    // A group that did not open, and raised no alarm, was never made.
    if (!contribution.has_open_group() || result.has_error()) return;
  }
  v1::Memory::Group& group = groups_[name];
  if (contribution.has_open_group()) {
    if (!group.ranks().empty()) return;
    *group.mutable_ranks() = contribution.open_group().ranks();
  }
  // These end an epoch, never a round, and each coordinator may word them anew.
  const v1::ErrorKind kind = result.error().kind();
  if (kind == v1::ERROR_KIND_MEMBERSHIP_CHANGED || kind == v1::ERROR_KIND_STALL) return;
  // After a failure an error says nothing new, and must not push out what others may need.
  if (result.has_error() && (group.has_failure() || failure_) &&
      result.error().message() == (group.has_failure() ? group.failure() : *failure_).message()) {
    return;
  }
  // Every member has entered a round that succeeds, and so has all earlier results.
  auto& results = *group.mutable_results();
  if (!result.has_error()) results.Clear();
  *results.Add() = result;
  if (results.size() > int{limits::kRetainedRounds + 1}) results.erase(results.begin());

  auto& layouts = *group.mutable_layouts();
  if (result.has_declared()) {
    v1::Memory::Layout& layout = *layouts.Add();
    layout.set_id(result.declared().layout());
    *layout.mutable_declare() = contribution.declare();
    // One more than the coordinator keeps, because a peer may be a round behind.
    if (layouts.size() > int{limits::kLayouts + 1}) layouts.erase(layouts.begin());
  } else if (contribution.has_step()) {
    const auto used = std::find_if(layouts.pointer_begin(), layouts.pointer_end(), [&](auto* l) {
      return l->id() == contribution.step().layout();
    });
    if (used != layouts.pointer_end()) std::rotate(used, used + 1, layouts.pointer_end());
  }
}

bool Memory::AddFailure(const v1::Alarm& alarm) {
  const bool news = !failure_;
  if (alarm.scope() != v1::Alarm::SCOPE_GROUP) {
    if (news) failure_ = alarm.error();
    return news;
  }
  v1::Memory::Group& group = groups_[alarm.round().group()];
  if (group.has_failure()) return false;
  *group.mutable_failure() = alarm.error();
  return news;
}

v1::Memory Memory::Recall(const v1::WorkerMessage* pending) const {
  v1::Memory memory;
  for (const auto& [name, group] : groups_) {
    v1::Memory::Group& out = *memory.add_groups() = group;
    out.set_name(name);
    if (group.has_failure() || failure_) out.clear_layouts();  // No step can use them now.
  }
  for (const auto& [key, value] : keys_) {
    v1::Memory::Key& entry = *memory.add_keys();
    entry.set_key(key);
    entry.set_value(value);
  }
  if (failure_) *memory.mutable_failure() = *failure_;
  if (pending != nullptr && pending->contribution().has_declare()) {
    *memory.mutable_pending() = pending->contribution();
  }
  memory.set_ending(ending_);
  return memory;
}

}  // namespace gradcoord::client
