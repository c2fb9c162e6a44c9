# The state machine. It does not link gRPC, so it cannot do I/O by accident.
gradcoord_room(session
  SOURCES src/link.cc src/memory.cc src/pending_call.cc src/reporter.cc
          src/round_order.cc src/session.cc src/status.cc
  PUBLIC gradcoord::proto absl::statusor
  PRIVATE absl::cord)

gradcoord_room(client
  SOURCES
    grpc/channel.cc grpc/fetch_status.cc grpc/handshake.cc grpc/knock.cc grpc/search.cc
    src/connection.cc src/job_name.cc src/options.cc src/secrets.cc src/this_process.cc
  PUBLIC gradcoord::session
  PRIVATE gradcoord::credentials gradcoord::service absl::cleanup Threads::Threads)
