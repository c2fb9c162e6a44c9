# The real kernels and their host side, built as C++ against the emulation's stand-ins for CUDA's
# headers. These are objects, so a program that links them never takes the back end that
# gradcoord::kernels holds.
set(cuda "${PROJECT_SOURCE_DIR}/kernels/cuda")
add_library(cuda_emulated OBJECT
  emulation/allocations.cc
  emulation/kernels.cc
  emulation/runtime.cc
  emulation/streams.cc
  emulation/threads.cc
  emulation/wait_kernel.cc
  ${cuda}/batch.cc
  ${cuda}/cuda_backend.cc
  ${cuda}/runtime.cc
  ${cuda}/queue/step_slot.cc
  ${cuda}/queue/step_slots.cc
  ${cuda}/table.cc
  ${cuda}/workspace.cc)
set_source_files_properties(emulation/kernels.cc emulation/wait_kernel.cc
  PROPERTIES COMPILE_OPTIONS "-O1;-fno-strict-aliasing;-Wno-unknown-pragmas")
# A shadow stack would not follow the threads from one stack to another. Nor would ThreadSanitizer,
# which still sees the streams, their copies and the wait.
set_source_files_properties(emulation/threads.cc
  PROPERTIES COMPILE_OPTIONS "-O1;-fcf-protection=none")
if(GRADCOORD_SANITIZE STREQUAL "thread")
  set_property(SOURCE emulation/kernels.cc emulation/threads.cc
    APPEND PROPERTY COMPILE_OPTIONS -fno-sanitize=thread)
endif()
target_include_directories(cuda_emulated PUBLIC emulation .. "${PROJECT_SOURCE_DIR}/kernels")
target_link_libraries(cuda_emulated PUBLIC gradcoord::backend)

gradcoord_test(cuda_backend_test
  SOURCES backend_test.cc emulation_test.cc
  LIBRARIES cuda_emulated kernels_contract
  LABEL cuda-emulated)
gradcoord_test(cuda_worker_test
  SOURCES worker_test.cc
  LIBRARIES cuda_emulated worker_cluster
  LABEL cuda-emulated)
gradcoord_test(cuda_queued_test
  SOURCES queued_clip_test.cc queued_ending_test.cc queued_groups_test.cc queued_step_test.cc
  LIBRARIES cuda_emulated worker_cluster
  LABEL threaded)

add_executable(gpu_check_emulated ../gpu/correctness.cc ../gpu/main.cc ../gpu/timing.cc)
target_link_libraries(gpu_check_emulated PRIVATE cuda_emulated gradcoord::kernels)
add_dependencies(cuda-emulated_tests gpu_check_emulated)
add_test(NAME gpu_check.emulated COMMAND gpu_check_emulated --small)
set_tests_properties(gpu_check.emulated PROPERTIES LABELS cuda-emulated)

add_test(NAME gpu_check.parts
  COMMAND "${GRADCOORD_TEST_PYTHON}" -B -m pytest "${PROJECT_SOURCE_DIR}/tests/gpu/test_parts.py")
set_tests_properties(gpu_check.parts PROPERTIES LABELS cuda-emulated)

# The same for the reference worker's GPU code. Its real loader finds this cuBLAS, which calls the
# runtime that the program exports.
add_library(cublas_emulated MODULE emulation/cublas.cc)
set_target_properties(cublas_emulated PROPERTIES OUTPUT_NAME cublas SUFFIX .so.0)
target_include_directories(cublas_emulated PRIVATE emulation)
target_link_libraries(cublas_emulated PRIVATE PkgConfig::OpenBLAS)

set(trainer_cuda "${PROJECT_SOURCE_DIR}/trainer/cuda")
add_library(trainer_emulated OBJECT
  emulation/model_kernels.cc ${trainer_cuda}/cublas_library.cc ${trainer_cuda}/gpu_processor.cc)
set_source_files_properties(emulation/model_kernels.cc PROPERTIES COMPILE_OPTIONS -O1)
target_compile_definitions(trainer_emulated
  PRIVATE GRADCOORD_CUBLAS_FOLDER="$<TARGET_FILE_DIR:cublas_emulated>")
target_include_directories(trainer_emulated PUBLIC "${trainer_cuda}")
target_link_libraries(trainer_emulated PUBLIC cuda_emulated gradcoord::trainer absl::strings
  ${CMAKE_DL_LIBS})

gradcoord_test(cuda_model_test
  SOURCES model_test.cc
  LIBRARIES trainer_emulated cuda_emulated
  LABEL cuda-emulated)

add_executable(worker_emulated)
target_link_libraries(worker_emulated PRIVATE gradcoord_worker_main trainer_emulated cuda_emulated)
foreach(program IN ITEMS cuda_model_test worker_emulated)
  set_target_properties(${program} PROPERTIES ENABLE_EXPORTS ON)
  add_dependencies(${program} cublas_emulated)
endforeach()
add_dependencies(cuda-emulated_tests worker_emulated gradcoord)

# The same for the Python extension, with a second module that makes arrays on the devices.
if(GRADCOORD_PYTHON)
  add_library(extension_emulated MODULE $<TARGET_OBJECTS:_native> python_arrays.cc)
  target_link_libraries(extension_emulated
    PRIVATE nanobind-static cuda_emulated gradcoord::hosting)
  add_dependencies(extension_emulated _native)
  add_dependencies(cuda-emulated_tests extension_emulated)
  add_test(NAME python.emulated
    COMMAND "${GRADCOORD_PYTHON}" -B -m pytest "${CMAKE_CURRENT_SOURCE_DIR}/test_python.py"
            "${CMAKE_CURRENT_SOURCE_DIR}/test_queued_torch.py")
  set_tests_properties(python.emulated PROPERTIES
    LABELS cuda-emulated
    ENVIRONMENT "PYTHONPATH=${PROJECT_BINARY_DIR}/python;GRADCOORD_EMULATED_EXTENSION=$<TARGET_FILE:extension_emulated>")
endif()

if(CMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit)
  return()
endif()

# It is there without nvcc too, to be skipped aloud or to fail under GRADCOORD_REQUIRE_TOOLS.
add_test(NAME cuda_compiled
  COMMAND "${GRADCOORD_TEST_PYTHON}" -B -m pytest "${CMAKE_CURRENT_SOURCE_DIR}/test_compiled.py")
list(JOIN GRADCOORD_CUDA_ARCHITECTURES " " architectures)
set_tests_properties(cuda_compiled PROPERTIES
  LABELS cuda-compiled
  ENVIRONMENT "GRADCOORD_BUILD_DIR=${PROJECT_BINARY_DIR};GRADCOORD_CUDA_ARCHITECTURES=${architectures};GRADCOORD_NVCC=${CUDAToolkit_NVCC_EXECUTABLE}")

if(NOT GRADCOORD_NVCC)
  return()
endif()

# With a card it must pass, and without one it must say so.
add_test(NAME gpu_check.script COMMAND "${PROJECT_SOURCE_DIR}/scripts/gpu-check" --small kernels)
set_tests_properties(gpu_check.script PROPERTIES LABELS cuda-compiled
  PASS_REGULAR_EXPRESSION "kernels +ok;cannot use a GPU: (this machine has no|the) NVIDIA driver")
