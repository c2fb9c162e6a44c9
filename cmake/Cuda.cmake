# Looks for nvcc. If there is one, sets:
#
#   GRADCOORD_NVCC                the command that compiles a kernel's source
#   GRADCOORD_CUDA_ARCHITECTURES  the cards that get machine code
#   GRADCOORD_NVCC_TARGETS        the flags for those, and for the PTX that later cards compile
#
# CMake's own CUDA language is not used: in 3.25 it has no C++20, and it would hand GCC's warning
# flags to nvcc.

find_package(CUDAToolkit 12 QUIET)
if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE OR NOT TARGET CUDA::cudart_static)
  message(STATUS "No nvcc of CUDA 12 or later: building without the CUDA back end")
  return()
endif()

cmake_path(GET CMAKE_CURRENT_LIST_DIR PARENT_PATH root)
# The exact sums need every product rounded on its own, and subnormals kept.
set(GRADCOORD_NVCC "${CUDAToolkit_NVCC_EXECUTABLE}" -std=c++20 -O2 --expt-relaxed-constexpr
  -fmad=false -ftz=false -Xcompiler=-fPIC -ccbin "${CMAKE_CXX_COMPILER}"
  "-I${root}/core/include" "-I${root}/kernels/include" "-I${root}/kernels")
if(GRADCOORD_WERROR)
  list(APPEND GRADCOORD_NVCC -Werror=all-warnings)
endif()

set(GRADCOORD_CUDA_ARCHITECTURES sm_80 sm_90)
if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
  list(APPEND GRADCOORD_CUDA_ARCHITECTURES sm_100)
endif()
# One PTX serves them all, so the slow half of the compiler runs once.
list(JOIN GRADCOORD_CUDA_ARCHITECTURES "," codes)
set(GRADCOORD_NVCC_TARGETS -arch=compute_80 "-code=${codes},compute_80")
