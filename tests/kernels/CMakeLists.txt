# The test bodies that every back end must pass.
add_library(kernels_contract OBJECT
  add_pass_test.cc
  backend_test.cc
  checksum_test.cc
  float_mode_test.cc
  norm_property_test.cc
  projection_test.cc
  read_pass_test.cc
  tensor.cc
  terms_test.cc
  write_pass_test.cc)
target_link_libraries(kernels_contract
  PUBLIC gradcoord_test_support gradcoord::kernels PkgConfig::GMP)
target_include_directories(kernels_contract PUBLIC "${PROJECT_SOURCE_DIR}/kernels")

gradcoord_test(kernels_cpu_test
  SOURCES cpu_backend_test.cc threads_test.cc work_list_test.cc
  LIBRARIES kernels_contract
  LABEL threaded)
gradcoord_test(kernels_allocation_test SOURCES allocation_test.cc LIBRARIES gradcoord::kernels)
