#include "gradcoord/core/scope.h"

#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"

namespace gradcoord {
namespace {

std::optional<std::string> CheckRecord(const ScopeRecord& record, int index) {
  if (auto problem = CheckName("its kind", record.kind, limits::kNameBytes)) return problem;
  if (!record.group.empty()) {
    if (auto problem = CheckName("its group", record.group, limits::kNameBytes)) return problem;
  }
  for (const int input : record.inputs) {
    if (input < 0 || input >= index) {
      return "its input " + std::to_string(input) + " is not an earlier record";
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::string> CheckScope(std::span<const ScopeRecord> records) {
  if (records.size() > limits::kScopeRecords) {
    return "the scope has more than " + std::to_string(limits::kScopeRecords) +
           " records, which is the limit";
  }
  for (int i = 0; i < static_cast<int>(records.size()); ++i) {
    if (auto problem = CheckRecord(records[i], i)) {
      return "record " + std::to_string(i) + " of the scope is wrong: " + *problem;
    }
  }
  return std::nullopt;
}

}  // namespace gradcoord
