#include "groups/parameter_groups.h"

#include <algorithm>
#include <cmath>
#include <iterator>
#include <map>
#include <numeric>
#include <set>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "context.h"
#include "gradcoord/client/status.h"
#include "gradcoord/core/limits.h"
#include "gradcoord/core/sketch.h"
#include "gradcoord/core/text.h"
#include "gradcoord/proto/convert.h"
#include "groups/patterns.h"

namespace gradcoord::worker {
namespace {

template <typename Value>
void SortWithoutRepeats(std::vector<Value>& values) {
  std::ranges::sort(values);
  values.erase(std::ranges::unique(values).begin(), values.end());
}

}  // namespace

std::optional<Error> GroupedTasks::Scale(kernels::Backend& backend,
                                         std::span<const GroupClip> limits) const {
  for (size_t group = 0, begin = 0; group < ends.size(); begin = ends[group++]) {
    const auto own = std::span(tasks).subspan(begin, ends[group] - begin);
    if (auto error = own.empty() ? std::nullopt : backend.Scale(own, limits[group].factor)) {
      return error;
    }
  }
  return std::nullopt;
}

std::optional<std::string> ParameterGroups::CheckWritten(const StepSettings& settings,
                                                         std::span<const Gradient> gradients) {
  if (settings.limits.empty() || std::ranges::all_of(gradients, &Gradient::write)) return {};
  return "`write` is off, but with limits by group there is no one factor for the caller to apply";
}

absl::StatusOr<ParameterGroups::Shared> ParameterGroups::Match(const StepSettings& settings,
                                                               std::span<const Shard> shards,
                                                               const Aliases& aliases,
                                                               const Channel* channel) {
  const auto refuse = [&](ErrorKind kind, const std::string& problem) {
    return channel != nullptr ? FailRound(*channel, kind, problem) : ToStatus({kind, problem, {0}});
  };
  auto groups = std::make_shared<ParameterGroups>();
  if (auto problem = groups->ListPatterns(settings)) return refuse(ErrorKind::kArgument, *problem);
  v1::Matches all;
  Matches matches = groups->MatchOwn(shards, aliases, all);
  for (size_t i = 0; i < shards.size(); ++i) {
    if (auto problem = groups->CheckOverlap(shards[i].name, matches[i])) {
      return refuse(ErrorKind::kLayout, *problem);
    }
  }
  if (channel != nullptr) {
    v1::Contribution contribution;
    *contribution.mutable_match_groups() = std::move(all);
    absl::StatusOr<v1::Result> reply = RunTagged(*channel, std::move(contribution), groups->Tag());
    if (!reply.ok()) return reply.status();
    if (!reply->has_matches()) return MalformedReply("match_groups");
    all = std::move(*reply->mutable_matches());
  }
  // Every member has the same union, so all refuse or none does.
  if (auto problem = groups->CheckUnion(all, shards)) return refuse(ErrorKind::kLayout, *problem);
  groups->Assign(all, shards, std::move(matches));
  return groups;
}

std::optional<std::string> ParameterGroups::ListPatterns(const StepSettings& settings) {
  norms_ = settings.norms;
  by_partition_ = settings.norms_by_partition;
  std::string text = by_partition_ ? "by partition" : "";
  std::set<std::string_view> seen;
  for (const auto& [name, patterns] : norms_) {
    if (auto problem = CheckName("a norm's name", name, limits::kPartitionNameBytes))
      return problem;
    if (!seen.insert(name).second) return "`norms` has " + Quote(name) + " twice";
    if (patterns.empty()) return "`norms` has no pattern for " + Quote(name);
    patterns_.insert(patterns_.end(), patterns.begin(), patterns.end());
    norm_of_.resize(patterns_.size(), static_cast<uint32_t>(names_.size()));
    names_.push_back(name);
    absl::StrAppend(&text, name.size(), ":", name, patterns.size(), ":");
  }
  for (const GroupLimit& limit : settings.limits) patterns_.push_back(limit.pattern);
  if (norms_.size() > limits::kNormGroups || patterns_.size() > limits::kPatterns) {
    return absl::StrCat("there are ", norms_.size(), " norms and ", patterns_.size(),
                        " patterns; the limits are ", limits::kNormGroups, " and ",
                        limits::kPatterns);
  }
  for (const std::string& pattern : patterns_) {
    if (auto problem = CheckName("a pattern", pattern, limits::kPartitionNameBytes)) return problem;
    absl::StrAppend(&text, pattern.size(), ":", pattern);
  }
  fingerprint_ = sketch::HashName(text);
  return std::nullopt;
}

// Ranks whose groups differ read it in their error.
std::string ParameterGroups::Tag() const {
  constexpr size_t kShownBytes = 140;
  std::string words = by_partition_ ? " norms=parameters" : "";
  for (size_t i = 0; i < patterns_.size() && words.size() < kShownBytes; ++i) {
    const std::string owner = i < norm_of_.size() ? names_[norm_of_[i]] : "max_norm";
    absl::StrAppend(&words, " ", owner, "=", patterns_[i]);
  }
  return absl::StrCat("#", absl::Hex(fingerprint_), Printable(words, kShownBytes));
}

ParameterGroups::Matches ParameterGroups::MatchOwn(std::span<const Shard> shards,
                                                   const Aliases& aliases, v1::Matches& own) const {
  std::vector<std::string> names;  // The shards' own, and then their others.
  std::vector<size_t> shard_of_alias;
  for (const Shard& shard : shards) {
    // An "@" and a rank tell a Stepper's distinct parameters apart. "*1" must not match rank 1's.
    const size_t end = shard.name.find_last_not_of("0123456789");
    const bool has_rank =
        aliases.contains(shard.name) && end != std::string::npos && shard.name[end] == '@';
    names.push_back(has_rank ? shard.name.substr(0, end) : shard.name);
  }
  for (size_t i = 0; i < shards.size(); ++i) {
    const auto others = aliases.find(shards[i].name);
    if (others == aliases.end()) continue;
    names.insert(names.end(), others->second.begin(), others->second.end());
    shard_of_alias.resize(names.size() - shards.size(), i);
  }
  const Matches by_name = MatchPatterns(patterns_, names);
  Matches matches(by_name.begin(), by_name.begin() + std::ssize(shards));
  for (size_t alias = 0; alias < shard_of_alias.size(); ++alias) {
    std::ranges::copy(by_name[shards.size() + alias],
                      std::back_inserter(matches[shard_of_alias[alias]]));
  }

  std::set<uint32_t> matched;
  for (size_t i = 0; i < shards.size(); ++i) {
    SortWithoutRepeats(matches[i]);
    matched.insert(matches[i].begin(), matches[i].end());
    // Every holder must count it in the same groups, or those would get a part of its norm.
    const bool has_other_holders = shards[i].replicas > 1 || shards[i].shard_world > 1;
    if (!by_partition_ && !(has_other_holders && matches[i] != by_name[i])) continue;
    v1::Matches::Partition& partition = *own.add_partitions();
    partition.set_name(shards[i].name);
    partition.mutable_patterns()->Add(matches[i].begin(), matches[i].end());
  }
  own.mutable_patterns()->Add(matched.begin(), matched.end());
  return matches;
}

std::optional<std::string> ParameterGroups::CheckOverlap(const std::string& partition,
                                                         std::span<const uint32_t> patterns) const {
  const auto first = std::ranges::lower_bound(patterns, norm_of_.size());
  if (patterns.end() - first < 2) return std::nullopt;
  return absl::StrCat(Quote(partition), " matches both ", Quote(patterns_[first[0]]), " and ",
                      Quote(patterns_[first[1]]),
                      " in `max_norm`, and can have only one limit. Narrow one of the patterns");
}

std::optional<std::string> ParameterGroups::CheckUnion(const v1::Matches& all,
                                                       std::span<const Shard> shards) const {
  for (uint32_t i = 0; i < patterns_.size(); ++i) {
    if (std::ranges::binary_search(all.patterns(), i)) continue;
    return absl::StrCat(i < norm_of_.size() ? "`norms`" : "`max_norm`", " has ",
                        Quote(patterns_[i]),
                        ", which matches no parameter on any rank. It must match a whole name",
                        shards.empty() ? "" : ", such as " + Quote(shards[0].name));
  }
  if (by_partition_ && static_cast<size_t>(all.partitions_size()) > limits::kNormGroups) {
    return absl::StrCat("the ranks have ", all.partitions_size(), " parameters, and at most ",
                        limits::kNormGroups,
                        " can have a norm each. Give `norms` patterns instead");
  }
  for (const v1::Matches::Partition& partition : all.partitions()) {
    const std::span<const uint32_t> patterns(partition.patterns().data(),
                                             partition.patterns().size());
    if (std::ranges::any_of(patterns, [&](uint32_t i) { return i >= patterns_.size(); })) {
      return "another rank has matched a pattern that this one lacks";
    }
    if (auto problem = CheckOverlap(partition.name(), patterns)) return problem;
  }
  return std::nullopt;
}

void ParameterGroups::Assign(const v1::Matches& all, std::span<const Shard> shards,
                             Matches matches) {
  std::map<std::string_view, int> listed;
  for (int i = 0; i < all.partitions_size(); ++i) {
    const std::string& name = all.partitions(i).name();
    if (listed.emplace(name, i).second && by_partition_) names_.push_back(name);
  }
  if (by_partition_) std::ranges::sort(names_);
  limit_of_.assign(shards.size(), limits());
  for (int i = 0; i < std::ssize(shards); ++i) {
    const auto add = [&](size_t group) {
      members_.push_back(
          {static_cast<uint32_t>(group), static_cast<uint32_t>(shards[i].replicas), i});
    };
    if (const auto found = listed.find(shards[i].name); found != listed.end()) {
      const auto& patterns = all.partitions(found->second).patterns();
      matches[i].assign(patterns.begin(), patterns.end());
      if (by_partition_) add(std::ranges::lower_bound(names_, shards[i].name) - names_.begin());
    }
    for (const uint32_t pattern : matches[i]) {
      if (pattern < norm_of_.size()) {
        add(norm_of_[pattern]);
      } else {
        limit_of_[i] = pattern - norm_of_.size();
      }
    }
    if (limits() > 0) add(names_.size() + limit_of_[i]);
  }
  SortWithoutRepeats(members_);
}

bool ParameterGroups::IsFor(const StepSettings& settings) const {
  return settings.norms_by_partition == by_partition_ && settings.norms == norms_ &&
         std::ranges::equal(settings.limits, std::span(patterns_).last(limits()), {},
                            &GroupLimit::pattern);
}

void ParameterGroups::Summarise(const StepSettings& settings, std::span<const int> indices,
                                std::span<const kernels::TensorStats> stats,
                                v1::GroupSums& out) const {
  out.set_fingerprint(fingerprint_);
  out.set_norms(static_cast<uint32_t>(names_.size()));
  for (const GroupLimit& limit : settings.limits) out.add_limits(limit.max_norm.value_or(0));
  if (limits() > 0) out.add_limits(settings.max_norm.value_or(0));

  std::vector<const kernels::TensorStats*> stats_of(limit_of_.size());
  for (size_t i = 0; i < stats.size(); ++i) stats_of[indices[i]] = &stats[i];
  ExactSum squares;
  for (auto member = members_.begin(); member != members_.end();) {
    const Member first = *member;
    squares.Clear();
    double maximum = 0;
    for (; member != members_.end() && member->group == first.group &&
           member->replicas == first.replicas;
         ++member) {
      if (const kernels::TensorStats* own = stats_of[member->shard]) {
        squares.Add(own->squares);
        maximum = Maximum(maximum, own->maximum);
      }
    }
    if (std::isfinite(maximum) && squares.IsZero()) continue;
    v1::GroupSums::Sum& sum = *out.add_sums();
    sum.set_group(first.group);
    sum.set_replicas(first.replicas);
    proto::Encode(squares, *sum.mutable_squares());
    if (!std::isfinite(maximum)) sum.set_nonfinite(maximum);
  }
}

bool ParameterGroups::Name(std::span<const double> norms, StepResult& result) const {
  if (norms.size() != names_.size() || result.limits.size() != (limits() > 0 ? limits() + 1 : 0)) {
    return false;
  }
  for (size_t i = 0; i < norms.size(); ++i) {
    result.norms.emplace_hint(result.norms.end(), names_[i], norms[i]);
  }
  for (size_t i = 0; i < result.limits.size(); ++i) {
    result.limits[i].pattern = i < limits() ? patterns_[norm_of_.size() + i] : "*";
  }
  return true;
}

GroupedTasks ParameterGroups::Sort(std::span<const int> indices,
                                   std::span<const kernels::ScaleTask> tasks) const {
  GroupedTasks sorted{std::vector<kernels::ScaleTask>(tasks.size()),
                      std::vector<size_t>(limits() + 1)};
  // Each group's count becomes its beginning, which moves on to its end as it is filled.
  std::vector<size_t>& ends = sorted.ends;
  for (const int shard : indices) ++ends[limit_of_[shard]];
  std::exclusive_scan(ends.begin(), ends.end(), ends.begin(), size_t{0});
  for (size_t i = 0; i < tasks.size(); ++i) sorted.tasks[ends[limit_of_[indices[i]]]++] = tasks[i];
  return sorted;
}

}  // namespace gradcoord::worker
