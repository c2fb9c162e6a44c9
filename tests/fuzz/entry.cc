// libFuzzer's hooks, compiled once for each GRADCOORD_FUZZ_TARGET.

#include <filesystem>
#include <fstream>
#include <iterator>

#include "targets.h"

// Seeds the corpus, if the first argument is an empty folder.
extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  namespace fs = std::filesystem;
  if (*argc < 2 || !fs::is_directory((*argv)[1]) || !fs::is_empty((*argv)[1])) return 0;
  int index = 0;
  for (const std::vector<uint8_t>& seed : gradcoord::fuzz::Seeds()) {
    std::ofstream file(fs::path((*argv)[1]) / ("seed" + std::to_string(index++)), std::ios::binary);
    std::copy(seed.begin(), seed.end(), std::ostreambuf_iterator<char>(file));
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  gradcoord::fuzz::Reached reached;
  gradcoord::fuzz::GRADCOORD_FUZZ_TARGET({data, size}, reached);
  return 0;
}
