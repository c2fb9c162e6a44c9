foreach(asset page.css page.js icon.svg)
  file(READ assets/${asset} ${asset})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS assets/${asset})
endforeach()
configure_file(src/assets.cc.in assets.cc @ONLY)

gradcoord_room(observe
  SOURCES
    "${CMAKE_CURRENT_BINARY_DIR}/assets.cc"
    src/connection.cc
    src/history.cc
    src/html.cc
    src/http.cc
    src/http_server.cc
    src/job_log.cc
    src/job_page.cc
    src/ledger.cc
    src/members_section.cc
    src/metrics.cc
    src/monitor.cc
    src/page.cc
    src/plot.cc
    src/sections.cc
    src/site.cc
    src/snapshots.cc
    src/view.cc
  PUBLIC gradcoord::access gradcoord::coordinator absl::statusor
  PRIVATE gradcoord::server PkgConfig::Prometheus httplib::httplib OpenSSL::SSL absl::strings
          Threads::Threads)
# It shares the gRPC server's Listener.
target_include_directories(gradcoord_observe PRIVATE src ../grpc)
