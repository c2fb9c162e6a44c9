gradcoord_test(store_test
  SOURCES directory_store_test.cc elector_test.cc record_writer_test.cc
  LIBRARIES gradcoord::coordinator gradcoord::directory_store gradcoord::leadership)
target_include_directories(store_test PRIVATE "${PROJECT_SOURCE_DIR}/server/store")
target_compile_definitions(store_test PRIVATE GRADCOORD_TEST_DATA="${PROJECT_SOURCE_DIR}/tests/data")

gradcoord_test(failover_test
  SOURCES failover_test.cc
  LIBRARIES gradcoord::server gradcoord::worker
  LABEL threaded)
