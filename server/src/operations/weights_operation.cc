// announce_weights: the total weight of each term of a step's loss.

#include <algorithm>
#include <map>

#include "gradcoord/core/limits.h"
#include "gradcoord/core/text.h"
#include "gradcoord/proto/convert.h"
#include "operations/operation.h"

namespace gradcoord::server {
namespace {

class AnnounceWeights final : public Operation {
 public:
  using Operation::Operation;

  std::optional<Error> Add(int member, const v1::Contribution& contribution) override {
    TermWeights weights;
    if (auto problem = proto::Decode(contribution.announce_weights(), weights)) {
      return ArgumentError(*problem);
    }
    std::string names;
    for (const auto& [name, weight] : weights) {
      if (!sums_.contains(name)) {
        if (auto fault = memory_.Grow(sizeof(ExactSum) + kMapEntryBytes + name.size()))
          return fault;
      }
      sums_[name].Add(weight);
      names += (names.empty() ? "" : ", ") + (name.empty() ? "one number" : Quote(name));
    }
    if (weights.empty()) return std::nullopt;
    if (names != last_names_) {
      if (auto fault = memory_.Grow(kMapEntryBytes + names.size())) return fault;
    }
    most_terms_ = std::max(most_terms_, weights.size());
    claims_.Add(last_names_ = std::move(names), group_.ranks[member]);
    return std::nullopt;
  }

  Outcome Finish() override {
    // A rank may lack a term. But if none has all, one term most likely has two names.
    if (most_terms_ < sums_.size()) return {.error = Disagreement()};
    TermWeights totals;
    for (const auto& [name, sum] : sums_) totals[name] = sum.ToDouble();
    if (auto problem = CheckWeights(totals)) {
      return {.error =
                  Error{ErrorKind::kArgument,
                        "over all ranks of " + group_.title + ", " + *problem + ".", group_.ranks}};
    }
    Outcome outcome;
    proto::Encode(totals, *outcome.results.emplace_back().mutable_weights());
    return outcome;
  }

 private:
  Error Disagreement() const {
    constexpr size_t kShownBytes = 240;
    const std::vector<RanksByClaim::Entry> sorted = claims_.Sorted();
    const std::string story = RanksByClaim::Tell(sorted, [&](const RanksByClaim::Entry& entry) {
      return group_.roster.Name(entry.ranks) + " gave " + Printable(entry.claim, kShownBytes);
    });
    return {ErrorKind::kArgument,
            "ranks of " + group_.title + " disagree on the terms of the loss: " + story +
                ". Name the same terms on every rank, with the weight 0 where a batch has none.",
            RanksByClaim::AtFault(sorted)};
  }

  std::map<std::string, ExactSum> sums_;
  size_t most_terms_ = 0;  // Of any one member.
  RanksByClaim claims_;
  std::string last_names_;
};

}  // namespace

std::unique_ptr<Operation> MakeAnnounceWeights(GroupContext& group) {
  return std::make_unique<AnnounceWeights>(group);
}

}  // namespace gradcoord::server
