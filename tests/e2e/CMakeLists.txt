file(GLOB_RECURSE e2e_tests CONFIGURE_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/test_*.py")
foreach(file IN LISTS e2e_tests)
  cmake_path(GET file STEM name)
  add_test(NAME e2e.${name} COMMAND "${GRADCOORD_TEST_PYTHON}" -B -m pytest "${file}")
  set_tests_properties(e2e.${name} PROPERTIES
    LABELS e2e
    ENVIRONMENT "GRADCOORD_BUILD_DIR=${PROJECT_BINARY_DIR}")
endforeach()

add_test(NAME gpu_worker.emulated
  COMMAND "${GRADCOORD_TEST_PYTHON}" -B -m pytest
    "${CMAKE_CURRENT_SOURCE_DIR}/trainer/test_gpu_worker.py")
set_tests_properties(gpu_worker.emulated PROPERTIES
  LABELS cuda-emulated
  ENVIRONMENT "GRADCOORD_BUILD_DIR=${PROJECT_BINARY_DIR};GRADCOORD_EMULATED_WORKER=$<TARGET_FILE:worker_emulated>")

add_subdirectory(puppet)
