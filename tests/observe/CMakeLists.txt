pkg_check_modules(Prometheus REQUIRED IMPORTED_TARGET prometheus-cpp-core)
include_directories("${PROJECT_SOURCE_DIR}/server/observe/src")

gradcoord_test(observe_test
  SOURCES metrics_test.cc page_test.cc plot_test.cc
  LIBRARIES gradcoord::observe PkgConfig::Prometheus)
gradcoord_test(observe_http_test
  SOURCES http_test.cc
  LIBRARIES gradcoord::observe PkgConfig::Prometheus
  LABEL threaded)
