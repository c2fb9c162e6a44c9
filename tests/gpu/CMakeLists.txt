# A project of its own, which scripts/gpu-check builds with nothing but CMake, a compiler and nvcc.
cmake_minimum_required(VERSION 3.22)
project(gradcoord_gpu_check VERSION 0 LANGUAGES C CXX)

get_filename_component(top ../.. ABSOLUTE)
include("${top}/cmake/Toolchain.cmake")
include("${top}/cmake/Room.cmake")
include("${top}/cmake/Cuda.cmake")
if(NOT GRADCOORD_NVCC)
  message(FATAL_ERROR "nvcc of CUDA 12 or later was not found. Put it on PATH")
endif()

add_subdirectory("${top}/core" core)
add_subdirectory("${top}/kernels/src" kernels/src)
add_subdirectory("${top}/kernels/cuda" kernels/cuda)

add_executable(gpu_check correctness.cc main.cc timing.cc "${top}/kernels/cpu/portable.cc")
target_include_directories(gpu_check PRIVATE .. "${top}/kernels")
target_link_libraries(gpu_check PRIVATE gradcoord::cuda CUDA::cudart_static)
