add_library(gradcoord_gloo UNKNOWN IMPORTED)
set_target_properties(gradcoord_gloo PROPERTIES
  IMPORTED_LOCATION "${GLOO_LIBRARY}"
  INTERFACE_INCLUDE_DIRECTORIES "${GLOO_INCLUDE_DIR}")

# The parts that need no coordinator.
gradcoord_room(trainer
  SOURCES
    src/adamw.cc
    src/batch.cc
    src/breaker.cc
    src/checkpoint_directory.cc
    src/checkpoint_format.cc
    src/corpus.cc
    src/cpu_processor.cc
    src/directory_claim.cc
    src/encoding.cc
    src/engine.cc
    src/holding.cc
    src/mesh.cc
    src/model.cc
    src/progress.cc
    src/settings.cc
    src/sharding.cc
    src/step_log.cc
  PUBLIC gradcoord::core gradcoord::cross_entropy absl::status absl::statusor
  PRIVATE absl::str_format absl::strings gradcoord_gloo nlohmann_json::nlohmann_json
    PkgConfig::OpenBLAS Threads::Threads)

add_subdirectory(cuda)

# Objects, so that the tests can link the same program to the CUDA emulation.
add_library(gradcoord_worker_main OBJECT
  src/checkpointer.cc src/epoch.cc src/failure.cc src/flags.cc src/main.cc src/membership.cc
  src/reporter.cc src/signals.cc src/trainer.cc)
target_link_libraries(gradcoord_worker_main
  PUBLIC gradcoord::trainer gradcoord::worker absl::strings
  PRIVATE gradcoord::flags)
# Optimising CLI11's templates takes far longer than it could ever save.
set_source_files_properties(src/flags.cc PROPERTIES COMPILE_OPTIONS -O0)

add_executable(gradcoord-worker)
target_link_libraries(gradcoord-worker PRIVATE gradcoord_worker_main gradcoord::trainer_cuda)
