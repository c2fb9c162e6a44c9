find_package(GTest CONFIG REQUIRED)
# GMP's rationals are the reference that the exact arithmetic is tested against.
pkg_check_modules(GMP REQUIRED IMPORTED_TARGET gmpxx)
include(GoogleTest)
# The distribution's interpreter, which is the one that its pytest package serves.
set(GRADCOORD_TEST_PYTHON /usr/bin/python3 CACHE FILEPATH "A Python that has pytest")

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/bin")
# Test code is mostly assertions, which take far longer to optimise than to run.
add_compile_options(-O0)

add_library(gradcoord_test_support INTERFACE)
target_include_directories(gradcoord_test_support INTERFACE "${CMAKE_CURRENT_SOURCE_DIR}")
target_link_libraries(gradcoord_test_support INTERFACE GTest::gtest)

# The programs of each label. ThreadSanitizer builds only the threaded ones.
add_custom_target(unit_tests)
add_custom_target(threaded_tests)
add_custom_target(cuda-emulated_tests)

# gradcoord_test(NAME SOURCES ... LIBRARIES ... [LABEL unit|threaded|cuda-emulated])
function(gradcoord_test name)
  cmake_parse_arguments(TEST "" "LABEL" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name} ${TEST_SOURCES})
  target_link_libraries(${name} PRIVATE gradcoord_test_support GTest::gtest_main ${TEST_LIBRARIES})
  if(NOT TEST_LABEL)
    set(TEST_LABEL unit)
  endif()
  add_dependencies(${TEST_LABEL}_tests ${name})
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60
    PROPERTIES LABELS ${TEST_LABEL})
endfunction()

add_subdirectory(core)
add_subdirectory(kernels)
add_subdirectory(cuda)
add_subdirectory(server)
add_subdirectory(client)
add_subdirectory(sim)
add_subdirectory(fuzz)
add_subdirectory(worker)
add_subdirectory(wire)
add_subdirectory(trainer)
add_subdirectory(cli)
add_subdirectory(store)
add_subdirectory(access)
add_subdirectory(e2e)
add_subdirectory(observe)
add_subdirectory(kubernetes)
add_subdirectory(chaos)
add_subdirectory(package)
if(GRADCOORD_PYTHON)
  add_subdirectory(python)
endif()
