gradcoord_room(server
  SOURCES
    grpc_server.cc
    host.cc
    listen.cc
    status_calls.cc
    stream_calls.cc
  PUBLIC gradcoord::coordinator absl::statusor
  PRIVATE gradcoord::access gradcoord::leadership gradcoord::service spdlog::spdlog Threads::Threads)
