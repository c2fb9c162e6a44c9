// match_groups: the union of what the members' patterns match. It never sees a pattern's text.

#include <map>
#include <set>

#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "operations/operation.h"

namespace gradcoord::server {
namespace {

class MatchGroups final : public Operation {
 public:
  using Operation::Operation;

  std::optional<Error> Add(int /*member*/, const v1::Contribution& contribution) override {
    const v1::Matches& matches = contribution.match_groups();
    if (auto fault = Unite(matches.patterns(), patterns_)) return fault;
    for (const v1::Matches::Partition& partition : matches.partitions()) {
      const std::string& name = partition.name();
      if (!partitions_.contains(name)) {
        if (auto problem = CheckName("a partition's name", name, limits::kPartitionNameBytes)) {
          return ArgumentError(*problem);
        }
        if (auto fault = Grow(2 * kMapEntryBytes + name.size())) return fault;
      }
      if (auto fault = Unite(partition.patterns(), partitions_[name])) return fault;
    }
    return std::nullopt;
  }

  Outcome Finish() override {
    Outcome outcome;
    v1::Matches& matches = *outcome.results.emplace_back().mutable_matches();
    matches.mutable_patterns()->Add(patterns_.begin(), patterns_.end());
    for (const auto& [name, patterns] : partitions_) {
      v1::Matches::Partition& partition = *matches.add_partitions();
      partition.set_name(name);
      partition.mutable_patterns()->Add(patterns.begin(), patterns.end());
    }
    return outcome;
  }

 private:
  std::optional<Error> Unite(const google::protobuf::RepeatedField<uint32_t>& patterns,
                             std::set<uint32_t>& united) {
    for (const uint32_t pattern : patterns) {
      if (pattern >= limits::kPatterns) return ArgumentError("a pattern's number is out of range");
      if (auto fault = united.contains(pattern) ? std::nullopt : Grow(kMapEntryBytes)) return fault;
      united.insert(pattern);
    }
    return std::nullopt;
  }

  // The answer is smaller than what is held for it.
  std::optional<Error> Grow(size_t bytes) {
    if (memory_.bytes() + bytes <= limits::kReplyBytes) return memory_.Grow(bytes);
    return ArgumentError("the partitions that the patterns match take more than " +
                         std::to_string(limits::kReplyBytes) + " bytes. Use fewer groups");
  }

  std::set<uint32_t> patterns_;
  std::map<std::string, std::set<uint32_t>> partitions_;
};

}  // namespace

std::unique_ptr<Operation> MakeMatchGroups(GroupContext& group) {
  return std::make_unique<MatchGroups>(group);
}

}  // namespace gradcoord::server
