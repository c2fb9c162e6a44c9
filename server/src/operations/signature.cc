#include "operations/signature.h"

#include <algorithm>
#include <functional>
#include <map>
#include <string_view>
#include <vector>

#include "absl/strings/str_cat.h"
#include "errors.h"
#include "gradcoord/core/arguments.h"
#include "gradcoord/core/ranks_by_claim.h"
#include "gradcoord/core/text.h"
#include "gradcoord/proto/convert.h"

namespace gradcoord::server {
namespace {

using std::to_string;

std::string DescribeSkip(const SkipSpikes& skip) {
  return absl::StrCat("SkipSpikes(", skip.window, ", ", FormatNumber(skip.sigmas), ", ",
                      skip.patience, ")");
}

// Short, since a round keeps the signature of every member that differs.
std::string DescribeGroups(const v1::GroupSums& groups) {
  constexpr int kShownLimits = 4;
  const auto& limits = groups.limits();
  std::string words = FormatCount(groups.norms(), "norm") + ", max_norm [";
  for (int i = 0; i < std::min(limits.size(), kShownLimits); ++i) {
    absl::StrAppend(&words, i > 0 ? ", " : "", limits[i] == 0 ? "none" : FormatNumber(limits[i]));
  }
  const size_t hash = std::hash<std::string_view>()(
      {reinterpret_cast<const char*>(limits.data()), limits.size() * sizeof(double)});
  return absl::StrCat(words, limits.size() > kShownLimits ? ", ...]" : "]", ", #",
                      absl::Hex(hash ^ groups.fingerprint()));
}

// One "name=value" for every field, in a fixed order.
std::vector<std::string> Fields(const Signature& signature) {
  constexpr const char* kReductions[] = {"", "sum", "max", "min"};
  constexpr const char* kChecks[] = {"error", "warn", "off"};
  const StepSettings& settings = signature.settings;
  return {
      "tag=" + Quote(signature.tag),
      std::string("reduction=") + kReductions[signature.reduction],
      "length=" + to_string(signature.length),
      "layout=" + to_string(signature.layout),
      "step=" + (settings.step ? to_string(*settings.step) : "none"),
      "max_norm=" + (settings.max_norm ? FormatNumber(*settings.max_norm) : "none"),
      "epsilon=" + FormatNumber(settings.epsilon + 0.0),  // The sum turns -0 into 0.
      "loss_scale=" + FormatNumber(settings.loss_scale),
      "loss_replicas=" + to_string(settings.loss_replicas),
      std::string("replica_check=") + kChecks[static_cast<int>(settings.replica_check)],
      "replica_tolerance=" + FormatNumber(settings.replica_tolerance + 0.0),
      "divisor=" + (settings.divisor ? to_string(*settings.divisor) : "none"),
      "skip=" + (settings.skip ? DescribeSkip(*settings.skip) : "none"),
      "groups=(" + signature.groups + ")",
      "ranks=[" + signature.ranks + "]",
  };
}

std::string Claim(const Signature& signature) {
  std::string claim = signature.call + to_string(signature.ranks_hash) + " " + signature.tag;
  for (const std::string& field : Fields(signature)) claim += "\n" + field;
  return claim;
}

// The call with its tag, and the fields in which it differs from the same call on other ranks.
std::string Show(const Signature& signature, const std::vector<const Signature*>& rivals) {
  const std::vector<std::string> fields = Fields(signature);
  std::vector<bool> shown(fields.size());
  shown[0] = !signature.tag.empty();
  for (const Signature* rival : rivals) {
    if (rival->call != signature.call) continue;
    const std::vector<std::string> theirs = Fields(*rival);
    for (size_t i = 0; i < fields.size(); ++i) shown[i] = shown[i] || theirs[i] != fields[i];
    shown.back() = shown.back() || rival->ranks_hash != signature.ranks_hash;
  }
  std::string arguments;
  for (size_t i = 0; i < fields.size(); ++i) {
    if (shown[i]) arguments += (arguments.empty() ? "" : ", ") + fields[i];
  }
  return signature.call + ("(" + Printable(arguments, 180) + ")");
}

}  // namespace

const char* CallName(const v1::Contribution& contribution) {
  if (contribution.has_failure()) return "abort";
  if (contribution.has_barrier()) return "barrier";
  if (contribution.has_all_reduce()) return "all_reduce";
  if (contribution.has_all_gather()) return "all_gather";
  if (contribution.has_declare()) return "declare";
  if (contribution.has_open_group()) return "group";
  if (contribution.has_complete_loss()) return "complete_loss";
  if (contribution.has_agree_scope()) return "agree_scope";
  if (contribution.has_announce_weights()) return "announce_weights";
  if (contribution.has_match_groups()) return "match_groups";
  if (contribution.step().mode() == v1::STEP_MODE_MEASURE) return "measure";
  if (contribution.step().mode() == v1::STEP_MODE_CLIP) return "clip";
  if (contribution.step().mode() == v1::STEP_MODE_FINISH) return "finish_step";
  return "unknown";
}

std::optional<Error> ReadSignature(const v1::Contribution& contribution, Signature& signature) {
  signature.call = CallName(contribution);
  if (signature.call == std::string_view("unknown")) {
    return ArgumentError(
        "it made a call that this coordinator does not know; is the coordinator older?");
  }
  signature.length =
      contribution.all_reduce().values_size() + contribution.all_gather().values_size();
  if (auto problem = CheckScalars(contribution.tag(), signature.length))
    return ArgumentError(*problem);
  signature.tag = contribution.tag();
  if (contribution.has_all_reduce()) {
    signature.reduction = contribution.all_reduce().reduction();
    if (signature.reduction < v1::REDUCTION_SUM || signature.reduction > v1::REDUCTION_MIN) {
      return ArgumentError("the reduction must be sum, max or min");
    }
  } else if (contribution.has_step()) {
    signature.layout = contribution.step().layout();
    signature.settings = proto::Decode(contribution.step().settings());
    if (const v1::Step& step = contribution.step(); step.has_groups()) {
      if (auto problem = proto::CheckGroupSums(step.groups())) return ArgumentError(*problem);
      signature.groups = DescribeGroups(step.groups());
    }
    return AsError(CheckSettings(signature.settings));
  } else if (contribution.has_open_group()) {
    const auto& ranks = contribution.open_group().ranks();
    signature.ranks = FormatRuns({ranks.data(), static_cast<size_t>(ranks.size())});
    signature.ranks_hash = std::hash<std::string_view>()(
        {reinterpret_cast<const char*>(ranks.data()), ranks.size() * sizeof(int32_t)});
  }
  return std::nullopt;
}

Error ExplainMismatch(const std::string& round, const Roster& roster, const Signature& first,
                      std::span<const int> first_ranks,
                      std::span<const std::pair<int, Signature>> others) {
  RanksByClaim claims;
  std::map<std::string, const Signature*> signatures;
  const std::string first_claim = Claim(first);
  signatures[first_claim] = &first;
  for (const int rank : first_ranks) claims.Add(first_claim, rank);
  for (const auto& [rank, signature] : others) {
    claims.Add(signatures.emplace(Claim(signature), &signature).first->first, rank);
  }

  const std::vector<RanksByClaim::Entry> sorted = claims.Sorted();
  const std::vector<const Signature*> rivals = {signatures[sorted[0].claim],
                                                signatures[sorted[1 % sorted.size()].claim],
                                                signatures[sorted.back().claim]};
  const std::string story = RanksByClaim::Tell(sorted, [&](const RanksByClaim::Entry& entry) {
    return roster.Name(entry.ranks) + " called " + Show(*signatures[entry.claim], rivals);
  });
  return {ErrorKind::kOrder,
          "ranks disagree on " + round + ": " + story +
              ". Every rank must make the same calls, in the same order, with the same settings; "
              "look for a branch or a value that depends on the rank.",
          RanksByClaim::AtFault(sorted)};
}

}  // namespace gradcoord::server
