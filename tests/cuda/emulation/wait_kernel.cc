// The real wait, as C++. It is apart from the other kernels, so that ThreadSanitizer can watch it.

#include "cuda/queue/wait_kernel.cu"
