#include "settings.h"

#include <array>
#include <bit>

#include "absl/strings/str_cat.h"
#include "gradcoord/core/ranks_by_claim.h"
#include "gradcoord/core/text.h"
#include "word_halves.h"

namespace gradcoord::trainer {
namespace {

// Each field is one 64-bit word.
struct Field {
  const char* flag;
  std::string (*show)(uint64_t word);
};

std::string ShowHash(uint64_t word) {
  return absl::StrCat("text with the fingerprint ", absl::Hex(word, absl::kZeroPad16));
}
std::string ShowInteger(uint64_t word) { return absl::StrCat(word); }
std::string ShowNumber(uint64_t word) {
  return word == 0 ? "none" : FormatNumber(std::bit_cast<double>(word));
}

std::string ShowPresence(uint64_t word) { return word == 0 ? "none" : "one"; }

// Those of a Recipe come first.
constexpr std::array<Field, 10> kFields = {{{"--data", ShowHash},
                                            {"--seed", ShowInteger},
                                            {"--batch", ShowInteger},
                                            {"--learning-rate", ShowNumber},
                                            {"--max-norm", ShowNumber},
                                            {"--steps", ShowInteger},
                                            {"--replicas", ShowInteger},
                                            {"--microbatches", ShowInteger},
                                            {"--checkpoint", ShowPresence},
                                            {"--checkpoint-every", ShowInteger}}};

}  // namespace

Recipe MakeRecipe(const Settings& settings, uint64_t data_fingerprint) {
  return {data_fingerprint, settings.seed, static_cast<uint64_t>(settings.batch),
          std::bit_cast<uint64_t>(settings.learning_rate),
          std::bit_cast<uint64_t>(settings.max_norm.value_or(0))};
}

std::optional<std::string> FindChange(const Recipe& saved, const Recipe& now) {
  for (size_t index = 0; index < saved.size(); ++index) {
    if (saved[index] == now[index]) continue;
    const Field& field = kFields[index];
    return absl::StrCat("it was made with ", field.flag, " ", field.show(saved[index]),
                        ", and this run has ", field.show(now[index]),
                        ". Give the same, or another --checkpoint");
  }
  return std::nullopt;
}

std::vector<double> EncodeSettings(const Settings& settings, const Recipe& recipe) {
  const std::array<int64_t, kFields.size() - std::tuple_size_v<Recipe>> others = {
      settings.steps, settings.replicas, settings.microbatches,
      settings.checkpoint_every.has_value(), settings.checkpoint_every.value_or(0)};
  std::vector<uint64_t> words(recipe.begin(), recipe.end());
  words.insert(words.end(), others.begin(), others.end());
  std::vector<double> numbers;
  for (const uint64_t word : words) {
    numbers.push_back(HighHalf(word));
    numbers.push_back(LowHalf(word));
  }
  return numbers;
}

std::optional<std::string> FindDisagreement(std::span<const std::vector<double>> ranks) {
  const auto phrase = [](const RanksByClaim::Entry& entry) {
    return FormatRanks(entry.ranks) + (entry.ranks.size() == 1 ? " has " : " have ") + entry.claim;
  };
  for (size_t index = 0; index < kFields.size(); ++index) {
    const Field& field = kFields[index];
    RanksByClaim claims;
    for (int rank = 0; rank < std::ssize(ranks); ++rank) {
      claims.Add(field.show(JoinHalves(ranks[rank][2 * index], ranks[rank][2 * index + 1])), rank);
    }
    const std::vector<RanksByClaim::Entry> values = claims.Sorted();
    if (values.size() == 1) continue;
    return absl::StrCat("the ranks differ in ", field.flag, ": ",
                        RanksByClaim::Tell(values, phrase), ". Give every rank the same");
  }
  return std::nullopt;
}

}  // namespace gradcoord::trainer
