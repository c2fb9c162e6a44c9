#pragma once

#include <random>
#include <vector>

namespace gradcoord::test {

// The same on every rank that gives this seed.
inline std::vector<float> Noise(size_t size, unsigned seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal;
  std::vector<float> values(size);
  for (float& value : values) value = normal(random);
  return values;
}

}  // namespace gradcoord::test
