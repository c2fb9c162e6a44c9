#include "settings.h"

#include <algorithm>
#include <array>
#include <bit>
#include <map>

#include "absl/strings/str_cat.h"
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

// Ranks that hold the same value.
struct Camp {
  uint64_t word;
  std::vector<int> ranks;
};

// The largest camp first, and otherwise in the order of their lowest ranks.
std::vector<Camp> FindCamps(std::span<const std::vector<double>> ranks, size_t field) {
  std::vector<Camp> camps;
  std::map<uint64_t, size_t> places;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    const uint64_t word = JoinHalves(ranks[rank][2 * field], ranks[rank][2 * field + 1]);
    const auto [place, is_new] = places.emplace(word, camps.size());
    if (is_new) camps.push_back({word, {}});
    camps[place->second].ranks.push_back(rank);
  }
  std::stable_sort(camps.begin(), camps.end(),
                   [](const Camp& a, const Camp& b) { return a.ranks.size() > b.ranks.size(); });
  return camps;
}

std::string Describe(const Camp& camp, const Field& field) {
  return absl::StrCat(FormatRanks(camp.ranks), camp.ranks.size() == 1 ? " has " : " have ",
                      field.show(camp.word));
}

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

std::vector<double> EncodeSettings(const Settings& settings, uint64_t data_fingerprint) {
  const Recipe recipe = MakeRecipe(settings, data_fingerprint);
  std::vector<uint64_t> words(recipe.begin(), recipe.end());
  for (const int64_t word : std::array<int64_t, kFields.size() - std::tuple_size_v<Recipe>>{
           settings.steps, settings.replicas, settings.microbatches,
           settings.checkpoint_every.has_value(), settings.checkpoint_every.value_or(0)}) {
    words.push_back(word);
  }
  std::vector<double> numbers;
  for (const uint64_t word : words) {
    numbers.push_back(HighHalf(word));
    numbers.push_back(LowHalf(word));
  }
  return numbers;
}

std::optional<std::string> FindDisagreement(std::span<const std::vector<double>> ranks) {
  constexpr size_t kListedCamps = 4;
  for (size_t index = 0; index < kFields.size(); ++index) {
    const std::vector<Camp> camps = FindCamps(ranks, index);
    if (camps.size() == 1) continue;
    const Field& field = kFields[index];
    std::string message = absl::StrCat("the ranks differ in ", field.flag, ": ");
    for (size_t i = 1; i < std::min(camps.size(), kListedCamps); ++i) {
      absl::StrAppend(&message, Describe(camps[i], field), ", ");
    }
    if (camps.size() > kListedCamps) message += "other ranks have other values, ";
    return absl::StrCat(message, "but ", Describe(camps[0], field), ". Give every rank the same");
  }
  return std::nullopt;
}

}  // namespace gradcoord::trainer
