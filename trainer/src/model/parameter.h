#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace gradcoord::trainer {

// One named tensor, and its place in the flat array that holds all of a model's.
struct Parameter {
  std::string name;
  std::vector<int64_t> shape;
  int64_t offset = 0;
  int64_t size = 0;
};

}  // namespace gradcoord::trainer
