gradcoord_test(token_test SOURCES token_test.cc LIBRARIES gradcoord::access gradcoord::credentials)

add_executable(access_worker access_worker.cc)
target_link_libraries(access_worker PRIVATE gradcoord::worker)

file(GLOB access_tests CONFIGURE_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/test_*.py")
foreach(file IN LISTS access_tests)
  cmake_path(GET file STEM name)
  set(label e2e)
  if(name STREQUAL "test_grpcurl")
    set(label platform)
  endif()
  add_test(NAME access.${name} COMMAND "${GRADCOORD_TEST_PYTHON}" -B -m pytest "${file}")
  set_tests_properties(access.${name} PROPERTIES
    LABELS ${label}
    ENVIRONMENT "GRADCOORD_BUILD_DIR=${PROJECT_BINARY_DIR}")
endforeach()
