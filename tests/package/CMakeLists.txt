# Never built here. It gives the linter the files' flags.
add_library(package_host OBJECT EXCLUDE_FROM_ALL outside/alone.cc outside/host.cc)
target_link_libraries(package_host
  PRIVATE gradcoord::cross_entropy gradcoord::directory_store gradcoord::hosting gradcoord::server)

if(NOT GRADCOORD_SANITIZE)
  add_test(NAME package
    COMMAND "${GRADCOORD_TEST_PYTHON}" -B -m pytest "${CMAKE_CURRENT_SOURCE_DIR}/test_package.py")
  set_tests_properties(package PROPERTIES
    LABELS e2e
    ENVIRONMENT "GRADCOORD_BUILD_DIR=${PROJECT_BINARY_DIR}")
endif()
