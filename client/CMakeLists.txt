# The state machine. It does not link gRPC, so it cannot do I/O by accident.
gradcoord_room(session
  SOURCES src/link.cc src/memory.cc src/pending_call.cc src/round_order.cc src/route.cc src/session.cc
  PUBLIC gradcoord::proto)

gradcoord_room(client
  SOURCES
    grpc/channel.cc grpc/fetch_status.cc grpc/grpc_client.cc grpc/handshake.cc grpc/search.cc
    src/connection.cc src/identity.cc src/options.cc src/secrets.cc src/status.cc
  PUBLIC gradcoord::session absl::statusor
  PRIVATE gradcoord::credentials gradcoord::service absl::cleanup absl::cord Threads::Threads)
