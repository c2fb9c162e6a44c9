// Takes the place of this folder in a build without nvcc.

#include "gradcoord/kernels/cuda_backend.h"

namespace gradcoord::kernels {

std::optional<Error> MakeCudaBackend(std::unique_ptr<CudaBackend>& /*backend*/,
                                     const CudaOptions& /*options*/) {
  return Error{ErrorKind::kArgument,
               "cannot use a GPU: this build has no CUDA back end. Build it again with nvcc on "
               "PATH, or keep the tensors on the CPU"};
}

}  // namespace gradcoord::kernels
