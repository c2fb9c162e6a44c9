// The emulated cuBLAS: a shared library, which finds the emulated runtime in the program that loads
// it. A product is OpenBLAS's, in column-major order, and is queued on the default stream.

#include <cblas.h>
#include <cublas_v2.h>

#include "emulation.h"
#include "threads.h"

struct EmulatedCublas {
  int device = 0;
  cublasMath_t mode = CUBLAS_DEFAULT_MATH;
};

namespace emulation = gradcoord::emulation;

namespace {

// Whether a matrix that is `rows` by `columns` after `operation` has a long enough leading
// dimension. It must also lie in the device's memory.
bool Fits(int device, const float* data, cublasOperation_t operation, int rows, int columns,
          int leading) {
  if (operation == CUBLAS_OP_T) std::swap(rows, columns);
  if (rows < 1 || columns < 1 || leading < rows) return false;
  const size_t elements = static_cast<size_t>(columns - 1) * leading + rows;
  if (!emulation::IsDeviceMemory(device, data, elements * sizeof(float))) {
    emulation::Fault("a matrix outside the device's memory");
  }
  return true;
}

CBLAS_TRANSPOSE ToCblas(cublasOperation_t operation) {
  return operation == CUBLAS_OP_T ? CblasTrans : CblasNoTrans;
}

// It makes a call of the runtime, so that a test can have it fail.
bool IsCurrent(cublasHandle_t handle) {
  int device = 0;
  return cudaGetDevice(&device) == cudaSuccess && device == handle->device;
}

}  // namespace

cublasStatus_t cublasCreate_v2(cublasHandle_t* handle) {
  int device = 0;
  if (cudaGetDevice(&device) != cudaSuccess) return CUBLAS_STATUS_NOT_INITIALIZED;
  *handle = new EmulatedCublas{device};
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle) {
  delete handle;
  return cudaDeviceSynchronize() == cudaSuccess ? CUBLAS_STATUS_SUCCESS
                                                : CUBLAS_STATUS_EXECUTION_FAILED;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
  if (!IsCurrent(handle)) return CUBLAS_STATUS_NOT_INITIALIZED;
  handle->mode = mode;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSgemm_v2(cublasHandle_t handle, cublasOperation_t op_a, cublasOperation_t op_b,
                              int m, int n, int k, const float* alpha, const float* a, int lda,
                              const float* b, int ldb, const float* beta, float* c, int ldc) {
  if (!IsCurrent(handle)) return CUBLAS_STATUS_NOT_INITIALIZED;
  if (handle->mode != CUBLAS_PEDANTIC_MATH) emulation::Fault("a product that may use TF32");
  const int device = handle->device;
  if (!Fits(device, a, op_a, m, k, lda) || !Fits(device, b, op_b, k, n, ldb) ||
      !Fits(device, c, CUBLAS_OP_N, m, n, ldc)) {
    return CUBLAS_STATUS_INVALID_VALUE;
  }
  const auto product = [=, scale = *alpha, keep = *beta] {
    cblas_sgemm(CblasColMajor, ToCblas(op_a), ToCblas(op_b), m, n, k, scale, a, lda, b, ldb, keep,
                c, ldc);
  };
  return emulation::QueueWork(product, nullptr) == cudaSuccess ? CUBLAS_STATUS_SUCCESS
                                                               : CUBLAS_STATUS_EXECUTION_FAILED;
}

const char* cublasGetStatusString(cublasStatus_t status) {
  return status == CUBLAS_STATUS_INVALID_VALUE ? "an invalid value" : "an emulated failure";
}
