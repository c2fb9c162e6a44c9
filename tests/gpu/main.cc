// Usage: gpu_check [--small] [--sizes]
//
// --sizes prints each model's name and its tensors' lengths, for time_torch.py, and does no more.

#include <cstdio>
#include <string_view>

#include "cuda/gpu_tensor.h"
#include "gpu/check.h"

int main(int argc, char** argv) {
  namespace check = gradcoord::gpu_check;
  bool small = false;
  bool sizes = false;
  for (int i = 1; i < argc; ++i) {
    const std::string_view flag = argv[i];
    if (flag != "--small" && flag != "--sizes") {
      std::fprintf(stderr, "unknown argument \"%s\"; there are --small and --sizes\n", argv[i]);
      return 2;
    }
    (flag == "--small" ? small : sizes) = true;
  }
  if (sizes) {
    for (const check::Model& model : check::Models(small)) {
      std::string line = model.name;
      for (const int64_t elements : model.tensors) line += " " + std::to_string(elements);
      std::puts(line.c_str());
    }
    return 0;
  }

  std::setvbuf(stdout, nullptr, _IOLBF, BUFSIZ);
  const auto gpu = gradcoord::test::Gpu();
  if (!check::CheckPasses(*gpu, small)) return 1;
  std::puts("\nMedian milliseconds, and bandwidth as a share of the copy's:");
  for (const check::Model& model : check::Models(small)) check::TimePasses(*gpu, model, small);
  return 0;
}
