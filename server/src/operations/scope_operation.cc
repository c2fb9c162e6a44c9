#include <algorithm>
#include <bitset>
#include <map>

#include "gradcoord/core/arguments.h"
#include "gradcoord/core/limits.h"
#include "gradcoord/core/ranks_by_claim.h"
#include "gradcoord/core/text.h"
#include "gradcoord/proto/convert.h"
#include "operations/operation.h"

namespace gradcoord::server {
namespace {

using RecordSet = std::bitset<limits::kScopeRecords>;

// What a member recorded at `index`, in words.
std::string Claim(const std::vector<ScopeRecord>& records, size_t index) {
  if (index >= records.size()) return "nothing more";
  const ScopeRecord& record = records[index];
  return Quote(record.kind) + (record.group.empty() ? "" : " in group " + Quote(record.group));
}

// Members send what each record depends on, so the need that spreads from one rank to another is
// followed here, in one round.
class AgreeScope final : public Operation {
 public:
  using Operation::Operation;

  std::optional<Error> Add(int member, const v1::Contribution& contribution) override {
    std::vector<ScopeRecord> records;
    for (const v1::AgreeScope::Record& record : contribution.agree_scope().records()) {
      records.push_back(proto::Decode(record));
      if (records.size() > limits::kScopeRecords) break;
    }
    if (auto problem = CheckScope(records)) return ArgumentError(*problem);
    if (members_.empty()) {
      constexpr size_t kRecordBytes =
          sizeof(RecordSet) + sizeof(ScopeRecord) + 2 * limits::kNameBytes;
      if (auto fault = memory_.Grow(records.size() * kRecordBytes)) return fault;
      for (const ScopeRecord& record : records) first_.push_back({record.kind, record.group});
      inputs_.resize(records.size());
    }
    members_.push_back(member);
    const auto same = [](auto& a, auto& b) { return a.kind == b.kind && a.group == b.group; };
    const auto [own, theirs] = std::ranges::mismatch(records, first_, same);
    if (own != records.end() || theirs != first_.end()) {
      Dissent(member, records, own - records.begin());
      return std::nullopt;
    }
    for (size_t i = 0; i < records.size(); ++i) {
      if (records[i].needed) needed_.set(i);
      for (const int input : records[i].inputs) inputs_[i].set(input);
    }
    return std::nullopt;
  }

  Outcome Finish() override {
    for (size_t i = inputs_.size(); i-- > 0;) {
      if (needed_[i]) needed_ |= inputs_[i];
    }
    Outcome outcome;
    v1::Scope& scope = *outcome.results.emplace_back().mutable_scope();
    for (size_t i = 0; i < inputs_.size(); ++i) scope.add_needed(needed_[i]);
    return outcome;
  }

  bool disputed() const override { return !dissenters_.empty(); }

  Error DisputeError() const override {
    RanksByClaim claims;
    const std::string usual = Claim(first_, difference_);
    for (const int member : members_) {
      const auto found = dissenters_.find(member);
      claims.Add(found == dissenters_.end() ? usual : found->second, group_.ranks[member]);
    }
    const std::vector<RanksByClaim::Entry> sorted = claims.Sorted();
    const std::string story = RanksByClaim::Tell(sorted, [&](const RanksByClaim::Entry& entry) {
      return group_.roster.Name(entry.ranks) + " recorded " + entry.claim;
    });
    return {ErrorKind::kOrder,
            "ranks of " + group_.title + " first differ at record " + std::to_string(difference_) +
                " of the scope: " + story +
                ". Every rank's forward pass must run the same collectives in the same order, "
                "also when it has no tokens.",
            RanksByClaim::AtFault(sorted)};
  }

 private:
  // Only the earliest difference is kept: up to it, every member agrees with the first.
  void Dissent(int member, const std::vector<ScopeRecord>& records, size_t index) {
    if (dissenters_.empty() || index < difference_) {
      dissenters_.clear();
      difference_ = index;
    }
    if (index == difference_) dissenters_[member] = Claim(records, index);
  }

  std::vector<ScopeRecord> first_;  // Kinds and groups only.
  std::vector<int> members_;        // Those that have been added.
  RecordSet needed_;
  std::vector<RecordSet> inputs_;
  size_t difference_ = 0;
  std::map<int, std::string> dissenters_;  // By member, what each has there.
};

}  // namespace

std::unique_ptr<Operation> MakeAgreeScope(GroupContext& group) {
  return std::make_unique<AgreeScope>(group);
}

}  // namespace gradcoord::server
