# Defines gradcoord::trainer_cuda: the GPU's processor if nvcc is found, and otherwise its refusal.

add_library(gradcoord_trainer_no_cuda STATIC absent.cc)
target_link_libraries(gradcoord_trainer_no_cuda PUBLIC gradcoord::trainer)

if(NOT GRADCOORD_NVCC OR NOT TARGET CUDA::cublas)
  add_library(gradcoord::trainer_cuda ALIAS gradcoord_trainer_no_cuda)
  return()
endif()

set(object "${CMAKE_CURRENT_BINARY_DIR}/model_kernels.o")
add_custom_command(OUTPUT "${object}"
  COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${GRADCOORD_NVCC} ${GRADCOORD_NVCC_TARGETS}
          -MD -MF "${object}.d" -c "${CMAKE_CURRENT_SOURCE_DIR}/model_kernels.cu" -o "${object}"
  DEPENDS model_kernels.cu
  DEPFILE "${object}.d"
  COMMENT "Building CUDA object model_kernels.o"
  VERBATIM)

add_library(gradcoord_trainer_cuda STATIC cublas_library.cc gpu_processor.cc "${object}")
add_library(gradcoord::trainer_cuda ALIAS gradcoord_trainer_cuda)
# cuBLAS is loaded, not linked, so that the program starts without it.
target_compile_definitions(gradcoord_trainer_cuda
  PRIVATE GRADCOORD_CUBLAS_FOLDER="$<TARGET_FILE_DIR:CUDA::cublas>")
target_include_directories(gradcoord_trainer_cuda SYSTEM
  PRIVATE "$<TARGET_PROPERTY:CUDA::cublas,INTERFACE_INCLUDE_DIRECTORIES>")
target_link_libraries(gradcoord_trainer_cuda
  PUBLIC gradcoord::trainer PRIVATE absl::strings CUDA::cudart_static ${CMAKE_DL_LIBS})
