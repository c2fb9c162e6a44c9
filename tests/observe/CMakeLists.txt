include_directories("${PROJECT_SOURCE_DIR}/server/observe/src")

gradcoord_test(observe_test
  SOURCES culprits_test.cc metrics_test.cc page_test.cc plot_test.cc
  LIBRARIES gradcoord::observe spdlog::spdlog)
gradcoord_test(observe_http_test
  SOURCES http_test.cc
  LIBRARIES gradcoord::observe
  LABEL threaded)

foreach(name endpoints prometheus browser)
  add_test(NAME observe.test_${name}
    COMMAND "${GRADCOORD_TEST_PYTHON}" -B -m pytest "${CMAKE_CURRENT_SOURCE_DIR}/test_${name}.py")
  set_tests_properties(observe.test_${name} PROPERTIES
    LABELS platform
    ENVIRONMENT "GRADCOORD_BUILD_DIR=${PROJECT_BINARY_DIR}")
endforeach()
set_tests_properties(observe.test_endpoints PROPERTIES LABELS e2e)

if(GRADCOORD_PYTHON)
  add_test(NAME observe.test_torchrun
    COMMAND "${GRADCOORD_PYTHON}" -m pytest "${CMAKE_CURRENT_SOURCE_DIR}/test_torchrun.py")
  set_tests_properties(observe.test_torchrun PROPERTIES
    LABELS python
    ENVIRONMENT "GRADCOORD_BUILD_DIR=${PROJECT_BINARY_DIR}")
endif()
