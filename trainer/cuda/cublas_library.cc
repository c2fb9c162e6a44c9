#include "cublas_library.h"

#include <dlfcn.h>
#include <unistd.h>

#include "absl/strings/str_cat.h"

namespace gradcoord::trainer::cuda {
namespace {

absl::Status Unusable(const std::string& why) {
  return absl::FailedPreconditionError(
      absl::StrCat("cannot use a GPU: cuBLAS cannot be loaded: ", why,
                   ". Install it or add its folder to LD_LIBRARY_PATH, or use --device cpu"));
}

template <typename Function>
bool Find(void* library, const char* symbol, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, symbol));
  return function != nullptr;
}

}  // namespace

absl::StatusOr<Cublas> LoadCublas(const std::string& name) {
  const std::string in_toolkit = GRADCOORD_CUBLAS_FOLDER "/" + name;
  const bool has_toolkit = access(in_toolkit.c_str(), F_OK) == 0;
  void* library = dlopen(name.c_str(), RTLD_NOW);
  if (library == nullptr && has_toolkit) library = dlopen(in_toolkit.c_str(), RTLD_NOW);
  if (library == nullptr) return Unusable(dlerror());
  Cublas cublas;
  const bool complete = Find(library, "cublasCreate_v2", cublas.create) &&
                        Find(library, "cublasDestroy_v2", cublas.destroy) &&
                        Find(library, "cublasSetMathMode", cublas.set_math_mode) &&
                        Find(library, "cublasSgemm_v2", cublas.sgemm) &&
                        Find(library, "cublasGetStatusString", cublas.status_string);
  if (!complete) return Unusable(dlerror());
  return cublas;
}

}  // namespace gradcoord::trainer::cuda
