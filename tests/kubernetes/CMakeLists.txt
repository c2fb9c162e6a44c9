add_executable(store_puppet store_puppet.cc)
target_link_libraries(store_puppet
  PRIVATE gradcoord::kubernetes absl::strings nlohmann_json::nlohmann_json)

if(NOT GRADCOORD_SANITIZE)
  # One test, so that all share one API server.
  add_test(NAME kubernetes
    COMMAND "${GRADCOORD_TEST_PYTHON}" -B -m pytest "${CMAKE_CURRENT_SOURCE_DIR}")
  set_tests_properties(kubernetes PROPERTIES
    LABELS platform
    ENVIRONMENT "GRADCOORD_BUILD_DIR=${PROJECT_BINARY_DIR};GRADCOORD_PYTHON=${GRADCOORD_PYTHON}")
endif()
