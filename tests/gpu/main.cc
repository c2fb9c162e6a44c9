// Usage: gpu_check [--small] [--checks] [--times]
//
// With neither of the last two it does both.

#include <cstdio>
#include <string_view>

#include "cuda/gpu_tensor.h"
#include "gpu/check.h"

int main(int argc, char** argv) {
  namespace check = gradcoord::gpu_check;
  bool small = false;
  bool checks = false;
  bool times = false;
  for (int i = 1; i < argc; ++i) {
    const std::string_view flag = argv[i];
    if (flag != "--small" && flag != "--checks" && flag != "--times") {
      std::fprintf(stderr, "unknown argument \"%s\"; there are --small, --checks and --times\n",
                   argv[i]);
      return 2;
    }
    (flag == "--small" ? small : flag == "--checks" ? checks : times) = true;
  }

  std::setvbuf(stdout, nullptr, _IOLBF, BUFSIZ);
  const auto gpu = gradcoord::test::Gpu();
  const bool passed = (times && !checks) || check::CheckPasses(*gpu, small);
  if (times || !checks) {
    std::puts("Median milliseconds, and bandwidth as a share of the copy's:");
    for (const check::Model& model : check::Models(small)) check::TimePasses(*gpu, model, small);
  }
  return passed ? 0 : 1;
}
