#include "takeover/recovery.h"

#include <algorithm>
#include <utility>

#include "gradcoord/core/arguments.h"
#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "gradcoord/proto/convert.h"

namespace gradcoord::server {
namespace {

constexpr uint64_t kMaxCount = uint64_t{1} << 62;  // Of rounds, and of layouts.
constexpr size_t kEntryBytes = 256;

// A replayed error is passed on to the other members as the coordinator's own.
bool IsWellFormed(const v1::Error& error, int world_size) {
  const auto& ranks = error.ranks();
  return error.kind() != v1::ERROR_KIND_UNSPECIFIED && v1::ErrorKind_IsValid(error.kind()) &&
         !error.message().empty() &&
         Printable(error.message(), limits::kErrorBytes) == error.message() &&
         std::is_sorted(ranks.begin(), ranks.end()) &&
         (ranks.empty() || (ranks[0] >= 0 && *ranks.rbegin() < world_size));
}

}  // namespace

void Recovery::Excuse(int rank) {
  owing_.erase(rank);
  parts_.erase(rank);
}

std::optional<Error> Recovery::Add(int rank, const v1::Replay& replay) {
  Parts& parts = parts_.try_emplace(rank, Parts{"", Reservation(budget_)}).first->second;
  if (auto error = parts.memory.Grow(replay.part().size())) return error;
  parts.bytes += replay.part();
  if (!replay.last()) return std::nullopt;

  v1::Memory memory;
  const bool parsed = memory.ParseFromString(parts.bytes);
  parts_.erase(rank);
  if (!parsed) return ArgumentError("it is malformed");
  if (auto error = Check(rank, memory)) return error;
  size_t bytes = 0;
  if (memory.has_pending()) {
    bytes += memory.pending().ByteSizeLong();
    groups_[memory.pending().round().group()].members[rank].pending = memory.pending();
  }
  // A member that reconnects is asked again, but can have learned nothing else meanwhile.
  if (owing_.erase(rank) > 0) {
    for (v1::Memory::Group& group : *memory.mutable_groups()) {
      bytes += Merge(rank, std::move(group));
    }
    for (v1::Memory::Key& key : *memory.mutable_keys()) {
      bytes += kEntryBytes + key.ByteSizeLong();
      keys_.try_emplace(key.key(), Key{rank, std::move(*key.mutable_value())});
    }
    if (memory.has_failure()) Fail(proto::Decode(memory.failure()));
    ending_ = ending_ || memory.ending();
  }
  memory_.Force(bytes);
  return budget_.CheckRoom(0);
}

void Recovery::Fail(Error error) {
  if (!failure_) failure_ = std::move(error);
}

std::optional<Error> Recovery::Check(int rank, const v1::Memory& memory) const {
  const auto counts = [](uint64_t number) { return number > 0 && number < kMaxCount; };
  Error bad_error = ArgumentError("an error is malformed");
  if (memory.has_failure() && !IsWellFormed(memory.failure(), world_size_)) return bad_error;
  for (const v1::Memory::Group& group : memory.groups()) {
    if (group.has_failure() && !IsWellFormed(group.failure(), world_size_)) return bad_error;
    const std::vector<int> alone = {rank};
    const std::span<const int> ranks(group.ranks().data(), group.ranks().size());
    if (!group.name().empty()) {
      if (auto problem =
              CheckGroup(group.name(), ranks.empty() ? alone : ranks, rank, world_size_)) {
        return ArgumentError(*problem);
      }
      if (ranks.empty() && !group.has_failure()) return ArgumentError("a group has no ranks");
    }
    for (const v1::Result& result : group.results()) {
      if (result.has_error() && !IsWellFormed(result.error(), world_size_)) return bad_error;
      if (!counts(result.round().sequence()) || !counts(result.declared().layout() + 1)) {
        return ArgumentError("a round's number is out of range");
      }
    }
    for (const v1::Memory::Layout& layout : group.layouts()) {
      if (!counts(layout.id())) return ArgumentError("a layout's number is out of range");
    }
  }
  for (const v1::Memory::Key& key : memory.keys()) {
    if (auto problem = CheckKey(key.key(), key.value())) return ArgumentError(*problem);
  }
  return std::nullopt;
}

size_t Recovery::Merge(int rank, v1::Memory::Group group) {
  RecalledGroup& all = groups_[group.name()];
  RecalledGroup::Member& member = all.members[rank];
  const size_t ranks_before = all.ranks.size();
  all.ranks.insert(rank);
  if (!group.name().empty()) all.ranks.insert(group.ranks().begin(), group.ranks().end());
  size_t bytes = kEntryBytes + 48 * (all.ranks.size() - ranks_before);
  if (group.has_failure() && !all.failure) all.failure = proto::Decode(group.failure());
  for (v1::Result& result : *group.mutable_results()) {
    const uint64_t sequence = result.round().sequence();
    member.answered = std::max(member.answered, sequence);
    if (all.results.contains(sequence)) continue;
    bytes += kEntryBytes + result.ByteSizeLong();
    all.results[sequence] = std::move(result);
  }
  const bool orders = all.layout_order.size() < static_cast<size_t>(group.layouts_size());
  if (orders) all.layout_order.clear();
  for (v1::Memory::Layout& layout : *group.mutable_layouts()) {
    if (orders) all.layout_order.push_back(layout.id());
    bytes += kEntryBytes + layout.ByteSizeLong();
    member.layouts[layout.id()] = std::move(*layout.mutable_declare());
  }
  return bytes;
}

}  // namespace gradcoord::server
