add_library(worker_cluster STATIC cluster.cc)
target_link_libraries(worker_cluster
  PUBLIC gradcoord_test_support gradcoord::server gradcoord::worker)

gradcoord_test(worker_test
  SOURCES job_test.cc step_test.cc
  LIBRARIES worker_cluster PkgConfig::GMP
  LABEL threaded)
