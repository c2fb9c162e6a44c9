// Takes the place of this folder in a build without nvcc or cuBLAS.

#include "model/processor.h"

namespace gradcoord::trainer {

absl::StatusOr<std::shared_ptr<Processor<float>>> MakeGpuProcessor(int /*local_rank*/) {
  return absl::FailedPreconditionError(
      "cannot use a GPU: this worker was built without CUDA. Build it again with nvcc on PATH and "
      "cuBLAS beside it, or use --device cpu");
}

}  // namespace gradcoord::trainer
