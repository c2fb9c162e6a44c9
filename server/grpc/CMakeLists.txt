gradcoord_room(server
  SOURCES grpc_server.cc listen.cc log.cc
  PUBLIC gradcoord::coordinator absl::statusor
  PRIVATE gradcoord::service spdlog::spdlog Threads::Threads)
