# One fault of each main kind. scripts/chaos makes the long run.
add_test(NAME chaos.short
  COMMAND "${GRADCOORD_TEST_PYTHON}" -B "${CMAKE_CURRENT_SOURCE_DIR}/chaos.py"
          --faults 7 --partitions if-allowed --bin "${PROJECT_BINARY_DIR}/bin")
set_tests_properties(chaos.short PROPERTIES LABELS e2e PROCESSORS 2)
