#pragma once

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
  int batch = 32;               // The mean number of documents in a step's global batch.
  double learning_rate = 0.01;  // At its peak.
  std::optional<double> max_norm = 1.0;
  int replicas = 1;
};

// The settings and the data's fingerprint, as numbers for the ranks to gather.
std::vector<double> EncodeSettings(const Settings& settings, uint64_t data_fingerprint);

// Given each rank's numbers: the first thing they differ on and the ranks in the minority, or
// nothing.
std::optional<std::string> FindDisagreement(std::span<const std::vector<double>> ranks);

}  // namespace gradcoord::trainer
