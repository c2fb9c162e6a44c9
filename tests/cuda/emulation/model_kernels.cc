// The reference worker's real kernels, as C++.

#include "model_kernels.cu"
