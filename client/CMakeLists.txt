# The state machine. It does not link gRPC, so it cannot do I/O by accident.
gradcoord_room(session SOURCES src/memory.cc src/route.cc src/session.cc PUBLIC gradcoord::proto)

gradcoord_room(client
  SOURCES grpc/grpc_client.cc src/connection.cc src/identity.cc src/options.cc src/status.cc
  PUBLIC gradcoord::session absl::statusor
  PRIVATE gradcoord::service absl::cleanup absl::cord Threads::Threads)
