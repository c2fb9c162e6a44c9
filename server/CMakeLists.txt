# The state machine. It does not link gRPC, so it cannot do I/O by accident.
gradcoord_room(coordinator
  SOURCES
    src/coordinator.cc
    src/declare_operation.cc
    src/epoch.cc
    src/factions.cc
    src/group.cc
    src/group_reports.cc
    src/group_restore.cc
    src/history.cc
    src/job.cc
    src/job_departures.cc
    src/job_forming.cc
    src/job_status.cc
    src/job_store.cc
    src/key_store.cc
    src/layout_rules.cc
    src/partition.cc
    src/record.cc
    src/recovery.cc
    src/replicas.cc
    src/roster.cc
    src/round.cc
    src/scalar_operations.cc
    src/scope_operation.cc
    src/signature.cc
    src/step_operation.cc
    src/streams.cc
    src/totals_operation.cc
    src/waits.cc
  PUBLIC gradcoord::proto)

add_subdirectory(access)
add_subdirectory(store)
add_subdirectory(grpc)
add_subdirectory(kubernetes)
add_subdirectory(observe)
