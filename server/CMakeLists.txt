# The state machine. It does not link gRPC, so it cannot do I/O by accident.
gradcoord_room(coordinator
  SOURCES
    src/coordinator.cc
    src/history/ended_jobs.cc
    src/history/job_history.cc
    src/history/past.cc
    src/membership/admission.cc
    src/membership/current_epoch.cc
    src/membership/drains.cc
    src/membership/job.cc
    src/membership/job_status.cc
    src/membership/leavers.cc
    src/membership/liveness.cc
    src/membership/record.cc
    src/membership/refusals.cc
    src/membership/workers.cc
    src/operations/balances.cc
    src/operations/declare_operation.cc
    src/operations/layout_rules.cc
    src/operations/match_operation.cc
    src/operations/replicas.cc
    src/operations/scalar_operations.cc
    src/operations/scope_operation.cc
    src/operations/signature.cc
    src/operations/sketch_weights.cc
    src/operations/step_operation.cc
    src/operations/weights_operation.cc
    src/progress/hold_up.cc
    src/progress/pace.cc
    src/progress/reports.cc
    src/progress/stall_watch.cc
    src/rounds/epoch.cc
    src/rounds/group.cc
    src/rounds/history.cc
    src/rounds/key_store.cc
    src/rounds/members.cc
    src/rounds/roster.cc
    src/rounds/round.cc
    src/rounds/waits.cc
    src/streams.cc
    src/takeover/held_streams.cc
    src/takeover/rebuild.cc
    src/takeover/recovery.cc
    src/takeover/stored_record.cc
  PUBLIC gradcoord::proto
  PRIVATE absl::strings)
target_include_directories(gradcoord_coordinator PRIVATE src)

add_subdirectory(access)
add_subdirectory(store)
add_subdirectory(grpc)
add_subdirectory(kubernetes)
add_subdirectory(observe)
