# A project of its own, to copy. Name gradcoord's installation in CMAKE_PREFIX_PATH, and set TORCH.
cmake_minimum_required(VERSION 3.25)
project(train LANGUAGES CXX)

find_package(gradcoord 0.1 REQUIRED)

# find_package(Torch) would demand nvcc for a CUDA build of torch, even to train on the CPU. And in
# CMAKE_PREFIX_PATH, torch's headers of Protobuf would be taken for those that gradcoord needs.
set(TORCH "" CACHE PATH "libtorch's folder, or the `torch` folder of its Python package")
if(NOT EXISTS "${TORCH}/lib/libtorch_cpu.so")
  message(FATAL_ERROR "Set TORCH to the folder that has lib/libtorch_cpu.so. It is \"${TORCH}\".")
endif()
# libtorch declares its Gloo back end with Gloo's headers, but does not ship them. Any release will
# do, as the program calls only the Gloo inside libtorch, and only through c10d.
find_path(GLOO_INCLUDE_DIR gloo/algorithm.h REQUIRED)

add_executable(train main.cc engine.cc)
target_compile_definitions(train PRIVATE USE_DISTRIBUTED USE_C10D_GLOO)
target_include_directories(train SYSTEM PRIVATE
  "${TORCH}/include" "${TORCH}/include/torch/csrc/api/include" "${GLOO_INCLUDE_DIR}")
target_link_libraries(train PRIVATE
  gradcoord::worker absl::strings "${TORCH}/lib/libtorch_cpu.so" "${TORCH}/lib/libc10.so")
# torch loads its own NVIDIA libraries. The linker would check it against the toolkit's older ones.
target_link_options(train PRIVATE LINKER:--allow-shlib-undefined)

# On a GPU gradcoord needs its CUDA back end too. If it has one, its package has found the toolkit.
if(TARGET CUDA::toolkit AND EXISTS "${TORCH}/lib/libtorch_cuda.so")
  # It must be of the release that torch was built with, as torch's options hold one of its structs.
  find_path(NCCL_INCLUDE_DIR nccl.h REQUIRED
    HINTS "${TORCH}/../nvidia/nccl/include" ${CUDAToolkit_INCLUDE_DIRS})
  target_compile_definitions(train PRIVATE USE_C10D_NCCL)
  target_include_directories(train SYSTEM PRIVATE "${NCCL_INCLUDE_DIR}")
  target_link_libraries(train PRIVATE
    "${TORCH}/lib/libtorch_cuda.so" "${TORCH}/lib/libc10_cuda.so" CUDA::toolkit)
  message(STATUS "Building for Gloo, and for NCCL with ${NCCL_INCLUDE_DIR}/nccl.h")
else()
  message(STATUS "Building for Gloo only, as gradcoord or torch has no CUDA back end")
endif()
