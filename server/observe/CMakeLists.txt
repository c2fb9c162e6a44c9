foreach(asset page.css page.js icon.svg)
  file(READ assets/${asset} ${asset})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS assets/${asset})
endforeach()
configure_file(src/page/assets.cc.in assets.cc @ONLY)

gradcoord_room(observe
  SOURCES
    "${CMAKE_CURRENT_BINARY_DIR}/assets.cc"
    src/http/connection.cc
    src/http/http.cc
    src/http/http_server.cc
    src/http/site.cc
    src/metrics/coordinator_log.cc
    src/metrics/history.cc
    src/metrics/job_log.cc
    src/metrics/metrics.cc
    src/metrics/monitor.cc
    src/metrics/snapshots.cc
    src/metrics/view.cc
    src/page/html.cc
    src/page/job_page.cc
    src/page/members_section.cc
    src/page/page.cc
    src/page/plot.cc
    src/page/sections.cc
  PUBLIC gradcoord::access gradcoord::coordinator absl::statusor
  PRIVATE gradcoord::server PkgConfig::Prometheus httplib::httplib OpenSSL::SSL absl::strings
          Threads::Threads)
# It shares the gRPC server's Listener.
target_include_directories(gradcoord_observe PRIVATE src ../grpc)
