#include "loss/announcement.h"

#include <algorithm>
#include <cmath>

#include "gradcoord/core/text.h"

namespace gradcoord::worker {

std::optional<int64_t> Announcement::Divisor() const {
  const bool has_weight = std::ranges::any_of(total, [](auto& term) { return term.second > 0; });
  return has_weight ? std::optional<int64_t>(1) : std::nullopt;
}

void Announcement::AddTermsTo(LossTotals& loss) const {
  for (const auto& [name, weight] : total) loss.AddTerm(name, 0, 0, 0);
}

std::optional<std::string> CheckAnnounced(const std::optional<Announcement>& announced,
                                          const LossTotals& loss) {
  constexpr double kTolerance = 1e-6;  // The caller may have added them up in float32.
  if (!announced) {
    if (loss.terms.empty()) return std::nullopt;
    return "the loss has terms, such as " + Quote(loss.terms.begin()->first) +
           ", whose weights were not announced. One backward can divide each term by its own "
           "global weight only if those are known before it";
  }
  TermWeights found;
  ExactSum in_terms;
  for (const auto& [name, term] : loss.terms) {
    if (!announced->total.contains(name)) return "no weight was announced for term " + Quote(name);
    found[name] = term.weight.ToDouble();
    in_terms.Add(term.weight);
  }
  if (loss.weight != in_terms) found[""] = loss.weight.ToDouble();
  if (found.contains("") && !announced->total.empty() && !announced->total.contains("")) {
    return "weights were announced by term, but a microbatch has a loss without terms";
  }
  TermWeights expected = announced->own;
  for (const auto& [name, weight] : found) expected.emplace(name, 0);
  for (const auto& [name, weight] : expected) {
    if (std::abs(found[name] - weight) <= kTolerance * weight) continue;
    return "its microbatches have a total weight of " + FormatNumber(found[name]) +
           (name.empty() ? "" : " in term " + Quote(name)) + ", but " + FormatNumber(weight) +
           " was announced, and the gradients are divided already. Run each microbatch once, with "
           "the weight that was announced for it";
  }
  return std::nullopt;
}

}  // namespace gradcoord::worker
