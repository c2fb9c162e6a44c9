add_library(worker_cluster STATIC cluster.cc)
target_link_libraries(worker_cluster
  PUBLIC gradcoord_test_support gradcoord::server gradcoord::worker)

gradcoord_test(worker_test
  SOURCES
    access_test.cc balance_test.cc bound_accumulator_test.cc copies_test.cc job_test.cc loss_test.cc
    inside_test.cc origin_test.cc step_test.cc
  LIBRARIES worker_cluster PkgConfig::GMP
  LABEL threaded)

gradcoord_test(elastic_rules_test
  SOURCES agreement_test.cc checkpoint_saver_test.cc
  LIBRARIES worker_cluster
  LABEL threaded)

gradcoord_test(hosting_test
  SOURCES hosting_test.cc
  LIBRARIES worker_cluster gradcoord::hosting
  LABEL threaded)

gradcoord_test(window_test
  SOURCES accumulator_test.cc cross_entropy_test.cc saved_test.cc window_files_test.cc
  LIBRARIES worker_cluster gradcoord::cross_entropy)
target_compile_definitions(window_test
  PRIVATE GRADCOORD_TEST_DATA="${PROJECT_SOURCE_DIR}/tests/data")

gradcoord_test(allocation_test SOURCES allocation_test.cc LIBRARIES worker_cluster)
