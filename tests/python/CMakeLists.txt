# Importing torch takes seconds, so each test is several files. The last takes all that are left.
file(GLOB_RECURSE remaining CONFIGURE_DEPENDS "${CMAKE_CURRENT_SOURCE_DIR}/test_*.py")

function(gradcoord_python_test name pattern)
  set(files ${remaining})
  list(FILTER files INCLUDE REGEX "/test_(${pattern})[^/]*$")
  list(REMOVE_ITEM remaining ${files})
  set(remaining ${remaining} PARENT_SCOPE)
  add_test(NAME python.${name} COMMAND "${GRADCOORD_PYTHON}" -m pytest ${files})
  set_tests_properties(python.${name} PROPERTIES
    LABELS python
    COST 100  # So that they start first.
    # Or every process would compile torch's sources again.
    ENVIRONMENT_MODIFICATION "PYTHONDONTWRITEBYTECODE=unset:"
    ENVIRONMENT
      "GRADCOORD_BUILD_DIR=${PROJECT_BINARY_DIR};PYTHONPATH=${PROJECT_BINARY_DIR}/python")
endfunction()

gradcoord_python_test(layouts "layouts")
gradcoord_python_test(stepper "stepper|gpu")
gradcoord_python_test(huggingface "huggingface|finetune")
gradcoord_python_test(scope "scope|abort|moe")
gradcoord_python_test(nccl "nccl|internals")
gradcoord_python_test(losses_and_clip "losses|objectives|clip")
gradcoord_python_test(elastic "elastic")
gradcoord_python_test(culprits "culprits")
gradcoord_python_test(manual "manual")
gradcoord_python_test(package ".")

add_library(faulty_blas MODULE culprits/faulty_blas.cc)
set_target_properties(faulty_blas PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests/bin")
target_link_libraries(faulty_blas PRIVATE ${CMAKE_DL_LIBS})
