gradcoord_test(session_test
  SOURCES hosts_test.cc reporter_test.cc session_test.cc
  LIBRARIES gradcoord_test_cluster)

gradcoord_test(job_name_test SOURCES job_name_test.cc LIBRARIES gradcoord::client)

gradcoord_test(resolver_test SOURCES knock_test.cc resolver_test.cc
  LIBRARIES gradcoord::client LABEL threaded)
target_include_directories(resolver_test PRIVATE "${PROJECT_SOURCE_DIR}/client/grpc")
