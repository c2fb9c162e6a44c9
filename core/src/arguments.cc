#include "gradcoord/core/arguments.h"

#include <algorithm>

#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"

namespace gradcoord {
namespace {

using std::to_string;

std::optional<std::string> CheckRank(int rank, int world_size) {
  if (rank >= 0 && rank < world_size) return std::nullopt;
  return "rank " + to_string(rank) + " is not from 0 to " + to_string(world_size - 1) +
         ", as world_size=" + to_string(world_size) + " requires";
}

std::optional<std::string> CheckRecord(const ScopeRecord& record, int index) {
  if (auto problem = CheckName("its kind", record.kind, limits::kNameBytes)) return problem;
  if (!record.group.empty()) {
    if (auto problem = CheckName("its group", record.group, limits::kNameBytes)) return problem;
  }
  for (const int input : record.inputs) {
    if (input < 0 || input >= index) {
      return "its input " + to_string(input) + " is not an earlier record";
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::string> CheckMember(std::string_view job, int rank, int world_size) {
  if (auto problem = CheckName("the job name", job, limits::kNameBytes)) return problem;
  if (world_size < 1 || world_size > limits::kWorldSize) {
    return "world_size is " + to_string(world_size) + "; it must be from 1 to " +
           to_string(limits::kWorldSize);
  }
  return CheckRank(rank, world_size);
}

std::optional<std::string> CheckPool(std::string_view job, int min_workers, int max_workers,
                                     int multiple_of) {
  if (auto problem = CheckName("the job name", job, limits::kNameBytes)) return problem;
  if (min_workers < 1 || min_workers > max_workers || max_workers > limits::kWorldSize) {
    return "min_workers is " + to_string(min_workers) + " and max_workers is " +
           to_string(max_workers) + "; an elastic job needs both, with 1 <= min_workers <= " +
           "max_workers <= " + to_string(limits::kWorldSize);
  }
  if (multiple_of >= 1 && max_workers / multiple_of * multiple_of >= min_workers) {
    return std::nullopt;
  }
  return "multiple_of is " + to_string(multiple_of) +
         "; it must be positive, and divide some size from min_workers=" + to_string(min_workers) +
         " to max_workers=" + to_string(max_workers);
}

std::optional<std::string> CheckGroup(std::string_view name, std::span<const int> ranks, int caller,
                                      int world_size) {
  if (auto problem = CheckName("the group name", name, limits::kNameBytes)) return problem;
  for (size_t i = 0; i < ranks.size(); ++i) {
    if (auto problem = CheckRank(ranks[i], world_size)) return problem;
    if (i > 0 && ranks[i] <= ranks[i - 1]) {
      return "rank " + to_string(ranks[i]) +
             (ranks[i] == ranks[i - 1] ? " is listed twice" : " is out of order");
    }
  }
  if (std::binary_search(ranks.begin(), ranks.end(), caller)) return std::nullopt;
  return "only its members open a group, and rank " + to_string(caller) + " is not among [" +
         FormatRuns(ranks) + "]";
}

std::optional<std::string> CheckKey(std::string_view key, std::string_view value) {
  if (auto problem = CheckName("the key", key, limits::kNameBytes)) return problem;
  if (value.size() <= limits::kKeyValueBytes) return std::nullopt;
  return "the value of key " + Quote(key) + " has " + to_string(value.size()) +
         " bytes; the limit is " + to_string(limits::kKeyValueBytes);
}

std::optional<std::string> CheckScalars(std::string_view tag, size_t values) {
  if (values > limits::kValuesPerRank) {
    return to_string(values) + " values were given; the limit is " +
           to_string(limits::kValuesPerRank) + ". Tensors belong on the tensor engine";
  }
  return tag.empty() ? std::nullopt : CheckName("the tag", tag, limits::kNameBytes);
}

std::optional<std::string> CheckScope(std::span<const ScopeRecord> records) {
  if (records.size() > limits::kScopeRecords) {
    return "the scope has more than " + to_string(limits::kScopeRecords) +
           " records, which is the limit";
  }
  for (int i = 0; i < static_cast<int>(records.size()); ++i) {
    if (auto problem = CheckRecord(records[i], i)) {
      return "record " + to_string(i) + " of the scope is wrong: " + *problem;
    }
  }
  return std::nullopt;
}

std::optional<std::string> CheckToken(std::string_view token) {
  if (token.size() > limits::kTokenBytes) {
    return "the token has " + std::to_string(token.size()) + " bytes; the limit is " +
           std::to_string(limits::kTokenBytes);
  }
  if (std::any_of(token.begin(), token.end(), [](char c) { return c <= ' ' || c > '~'; })) {
    return "the token must be printable ASCII, with no spaces inside it";
  }
  return std::nullopt;
}

}  // namespace gradcoord
