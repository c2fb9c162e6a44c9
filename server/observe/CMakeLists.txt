foreach(asset page.css page.js icon.svg)
  file(READ assets/${asset} ${asset})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS assets/${asset})
endforeach()
configure_file(src/page/assets.h.in generated/assets.h @ONLY)

gradcoord_room(observe
  SOURCES
    src/http/connection.cc
    src/http/http.cc
    src/http/http_server.cc
    src/http/own_names.cc
    src/http/site.cc
    src/metrics/history.cc
    src/metrics/job_log.cc
    src/metrics/metrics.cc
    src/metrics/monitor.cc
    src/metrics/view.cc
    src/page/findings.cc
    src/page/history_sections.cc
    src/page/html.cc
    src/page/job_page.cc
    src/page/members_section.cc
    src/page/page.cc
    src/page/plot.cc
    src/page/sections.cc
    src/page/work.cc
  PUBLIC gradcoord::access gradcoord::coordinator PkgConfig::Prometheus absl::statusor absl::strings
  PRIVATE gradcoord::server httplib::httplib OpenSSL::SSL spdlog::spdlog Threads::Threads)
# It shares the gRPC server's Listener.
target_include_directories(gradcoord_observe PRIVATE src ../grpc)
target_include_directories(gradcoord_observe PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/generated")
