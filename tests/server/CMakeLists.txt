add_library(gradcoord_test_cluster STATIC cluster.cc)
target_link_libraries(gradcoord_test_cluster
  PUBLIC gradcoord_test_support gradcoord::coordinator gradcoord::session)

gradcoord_test(coordinator_test
  SOURCES
    drain_test.cc
    elastic_test.cc
    fresh_start_test.cc
    history_test.cc
    hold_up_test.cc
    inside_test.cc
    large_job_test.cc
    layout_test.cc
    limits_test.cc
    membership_test.cc
    multiple_test.cc
    order_test.cc
    outage_test.cc
    pace_test.cc
    replica_test.cc
    takeover_test.cc
  LIBRARIES gradcoord_test_cluster GTest::gmock)
