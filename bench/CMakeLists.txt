add_executable(gradcoord-bench-kernels gradients.cc kernels_bench.cc plain_passes.cc)
target_link_libraries(gradcoord-bench-kernels
  PRIVATE gradcoord::kernels benchmark::benchmark Threads::Threads)

# For suite/python.py to load.
add_library(gradcoord-bench-plain MODULE plain_passes.cc)
target_link_libraries(gradcoord-bench-plain PRIVATE gradcoord::core Threads::Threads)
set_target_properties(gradcoord-bench-plain
  PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}")

add_executable(gradcoord-bench-head head_bench.cc)
target_link_libraries(gradcoord-bench-head PRIVATE gradcoord::cross_entropy)

add_executable(gradcoord-bench-rank wire/rank.cc)
target_link_libraries(gradcoord-bench-rank PRIVATE gradcoord::worker absl::strings)

add_executable(gradcoord-bench-load wire/crowd.cc wire/load.cc)
target_link_libraries(gradcoord-bench-load PRIVATE gradcoord::service absl::strings)

add_executable(gradcoord-bench-bare-server wire/bare_server.cc)
target_link_libraries(gradcoord-bench-bare-server
  PRIVATE gradcoord::service absl::strings)

add_executable(gradcoord-bench-sweep sweep.cc wire/crowd.cc)
target_link_libraries(gradcoord-bench-sweep PRIVATE gradcoord::cross_entropy gradcoord::service
  PkgConfig::OpenBLAS absl::strings nlohmann_json::nlohmann_json)

if(GRADCOORD_TESTS)
  add_test(NAME bench.smoke
    COMMAND "${GRADCOORD_TEST_PYTHON}" -B -m suite --smoke --build "${PROJECT_BINARY_DIR}"
            --json "${CMAKE_CURRENT_BINARY_DIR}/smoke.json" rounds scale cores soak
    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}")
  set_tests_properties(bench.smoke PROPERTIES LABELS e2e)
endif()

# Each row once at its small size, and a search for public calls that have none.
if(GRADCOORD_TESTS AND GRADCOORD_PYTHON)
  add_test(NAME bench.sweep
    COMMAND "${GRADCOORD_PYTHON}" -P -m suite --smoke --build "${PROJECT_BINARY_DIR}"
            --json "${CMAKE_CURRENT_BINARY_DIR}/sweep.json" sweep)
  set_tests_properties(bench.sweep PROPERTIES
    LABELS python
    ENVIRONMENT_MODIFICATION "PYTHONDONTWRITEBYTECODE=unset:"
    ENVIRONMENT "PYTHONPATH=${CMAKE_CURRENT_SOURCE_DIR}:${PROJECT_BINARY_DIR}/python")
endif()
