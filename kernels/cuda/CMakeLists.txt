# Defines gradcoord::cuda: the back end if nvcc is found, and otherwise its refusal.

add_library(gradcoord_no_cuda STATIC absent.cc)
target_link_libraries(gradcoord_no_cuda PUBLIC gradcoord::backend)

if(NOT GRADCOORD_NVCC)
  add_library(gradcoord::cuda ALIAS gradcoord_no_cuda)
  return()
endif()

set(objects "")
foreach(source IN ITEMS queue/wait_kernel.cu sum_kernels.cu write_kernels.cu)
  cmake_path(GET source STEM name)
  set(object "${CMAKE_CURRENT_BINARY_DIR}/${name}.o")
  add_custom_command(OUTPUT "${object}"
    COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${GRADCOORD_NVCC} ${GRADCOORD_NVCC_TARGETS}
            -MD -MF "${object}.d" -c "${CMAKE_CURRENT_SOURCE_DIR}/${source}" -o "${object}"
    DEPENDS ${source}
    DEPFILE "${object}.d"
    COMMENT "Building CUDA object ${name}.o"
    VERBATIM)
  list(APPEND objects "${object}")
endforeach()

add_library(gradcoord_cuda STATIC
  batch.cc cuda_backend.cc queue/step_slot.cc queue/step_slots.cc runtime.cc table.cc workspace.cc
  ${objects})
add_library(gradcoord::cuda ALIAS gradcoord_cuda)
target_include_directories(gradcoord_cuda PRIVATE ..)
# The static runtime looks for the driver only when it is called.
target_link_libraries(gradcoord_cuda PUBLIC gradcoord::backend PRIVATE CUDA::cudart_static)
