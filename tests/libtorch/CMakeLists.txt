# Never built here. It gives the linter the example's flags, and scripts/check-libtorch tests it.
execute_process(
  COMMAND "${GRADCOORD_PYTHON}" -c "import sysconfig; print(sysconfig.get_path('purelib'), end='')"
  OUTPUT_VARIABLE packages COMMAND_ERROR_IS_FATAL ANY)
set(example "${PROJECT_SOURCE_DIR}/examples/libtorch")

add_library(libtorch_example OBJECT EXCLUDE_FROM_ALL "${example}/engine.cc" "${example}/main.cc")
target_link_libraries(libtorch_example PRIVATE gradcoord::worker)
target_compile_definitions(libtorch_example PRIVATE USE_DISTRIBUTED USE_C10D_GLOO)
target_include_directories(libtorch_example SYSTEM PRIVATE
  "${packages}/torch/include" "${packages}/torch/include/torch/csrc/api/include")
if(GRADCOORD_NVCC)
  target_compile_definitions(libtorch_example PRIVATE USE_C10D_NCCL)
  target_include_directories(libtorch_example SYSTEM PRIVATE
    "${packages}/nvidia/nccl/include" ${CUDAToolkit_INCLUDE_DIRS})
endif()
