#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace gradcoord::trainer {

// What decides a run, besides its data. Every rank must have the same.
struct Settings {
  int64_t steps = 100;
  uint64_t seed = 1;
  int batch = 32;                // The mean number of documents in a step's global batch.
  double learning_rate = 0.002;  // At its peak. From 0.003 up, tiny texts train unstably.
  std::optional<double> max_norm = 1.0;
  int replicas = 1;
  int microbatches = 1;                     // In each rank's share of a step.
  std::optional<int64_t> checkpoint_every;  // None for a run without a checkpoint.
};

// What decides the losses, and so must not change when a run resumes: the data's fingerprint, the
// seed, the batch, the learning rate and the clipping. Checkpoints hold these words.
using Recipe = std::array<uint64_t, 5>;
Recipe MakeRecipe(const Settings& settings, uint64_t data_fingerprint);

// The first thing that a resumed run has changed, or nothing.
std::optional<std::string> FindChange(const Recipe& saved, const Recipe& now);

// The recipe and the other settings, as numbers for the ranks to gather.
std::vector<double> EncodeSettings(const Settings& settings, const Recipe& recipe);

// Given each rank's numbers: the first thing they differ on and the ranks in the minority, or
// nothing.
std::optional<std::string> FindDisagreement(std::span<const std::vector<double>> ranks);

}  // namespace gradcoord::trainer
