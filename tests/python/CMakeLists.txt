file(GLOB python_tests CONFIGURE_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/test_*.py")
foreach(file IN LISTS python_tests)
  cmake_path(GET file STEM name)
  add_test(NAME python.${name} COMMAND "${GRADCOORD_PYTHON}" -m pytest "${file}")
  set_tests_properties(python.${name} PROPERTIES
    LABELS python
    ENVIRONMENT
      "GRADCOORD_BUILD_DIR=${PROJECT_BINARY_DIR};PYTHONPATH=${PROJECT_BINARY_DIR}/python")
endforeach()
