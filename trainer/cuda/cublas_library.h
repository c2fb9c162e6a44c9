#pragma once

#include <cublas_v2.h>

#include <string>

#include "absl/status/statusor.h"

namespace gradcoord::trainer::cuda {

// The functions of a cuBLAS that was loaded at run time, and stays loaded.
struct Cublas {
  decltype(&cublasCreate_v2) create = nullptr;
  decltype(&cublasDestroy_v2) destroy = nullptr;
  decltype(&cublasSetMathMode) set_math_mode = nullptr;
  decltype(&cublasSgemm_v2) sgemm = nullptr;
  decltype(&cublasGetStatusString) status_string = nullptr;
};

// Looks where the system keeps libraries, and then in the toolkit that built this program.
absl::StatusOr<Cublas> LoadCublas(const std::string& name = "libcublas.so." +
                                                            std::to_string(CUBLAS_VER_MAJOR));

}  // namespace gradcoord::trainer::cuda
