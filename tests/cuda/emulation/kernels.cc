// The real kernels, as C++.

#include "cuda/sum_kernels.cu"
#include "cuda/write_kernels.cu"
