gradcoord_room(worker
  SOURCES
    src/agreement.cc
    src/collective_order.cc
    src/context.cc
    src/group.cc
    src/groups/parameter_groups.cc
    src/groups/patterns.cc
    src/job.cc
    src/loss/announcement.cc
    src/loss/loss.cc
    src/loss/shared_loss.cc
    src/queue/late_loss.cc
    src/queue/pending_step.cc
    src/queue/queue_step.cc
    src/queue/queued_round.cc
    src/queue/relay.cc
    src/queue/verdict.cc
    src/saved/json_window.cc
    src/saved/checkpoint_folder.cc
    src/saved/checkpoint_saver.cc
    src/saved/file_checksum.cc
    src/saved/layout_file.cc
    src/saved/saved_file.cc
    src/saved/saved_window.cc
    src/scope_needs.cc
    src/step/balance.cc
    src/step/balance_account.cc
    src/step/binding.cc
    src/step/compared_shards.cc
    src/step/layout.cc
    src/step/layout_step.cc
    src/step/lone_step.cc
    src/step/origin_search.cc
    src/step/step_round.cc
    src/survival.cc
    src/window/accumulation.cc
    src/window/accumulation_file.cc
    src/window/accumulation_places.cc
    src/window/accumulator.cc
    src/window/tensor_set.cc
    src/window/window_files.cc
    src/window/window_totals.cc
  PUBLIC gradcoord::client gradcoord::kernels absl::function_ref
  PRIVATE absl::cleanup absl::str_format absl::strings ZLIB::ZLIB
    $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
target_include_directories(gradcoord_worker PRIVATE src)

if(NOT GRADCOORD_TRAINER)
  return()
endif()

# Apart from the rest, so that a worker with its own losses needs no BLAS.
gradcoord_room(cross_entropy
  SOURCES src/loss/cross_entropy.cc
  PUBLIC gradcoord::worker
  PRIVATE $<BUILD_INTERFACE:PkgConfig::OpenBLAS> $<INSTALL_INTERFACE:PkgConfig::gradcoord_openblas>)
if(NOT GRADCOORD_SANITIZE)
  # At -O2 GCC leaves the loops over classes scalar.
  set_source_files_properties(src/loss/cross_entropy.cc PROPERTIES COMPILE_OPTIONS -O3)
endif()
