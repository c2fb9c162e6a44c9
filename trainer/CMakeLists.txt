add_library(gradcoord_gloo UNKNOWN IMPORTED)
set_target_properties(gradcoord_gloo PROPERTIES
  IMPORTED_LOCATION "${GLOO_LIBRARY}"
  INTERFACE_INCLUDE_DIRECTORIES "${GLOO_INCLUDE_DIR}")

# The parts that need no coordinator.
add_library(gradcoord_trainer STATIC
  src/checkpoint/checkpoint_directory.cc
  src/checkpoint/checkpoint_format.cc
  src/elastic/held_state.cc
  src/engine/engine.cc
  src/engine/meshes.cc
  src/engine/sharding.cc
  src/model/adamw.cc
  src/model/batch.cc
  src/model/corpus.cc
  src/model/cpu_processor.cc
  src/model/model.cc
  src/report/progress.cc
  src/report/step_log.cc
  src/settings.cc)
add_library(gradcoord::trainer ALIAS gradcoord_trainer)
target_include_directories(gradcoord_trainer PUBLIC src)
target_link_libraries(gradcoord_trainer
  PUBLIC gradcoord::core gradcoord::cross_entropy absl::status absl::statusor
  PRIVATE absl::str_format absl::strings gradcoord_gloo nlohmann_json::nlohmann_json
    PkgConfig::OpenBLAS Threads::Threads)

add_subdirectory(cuda)

# Objects, so that the tests can link the same program to the CUDA emulation.
add_library(gradcoord_worker_main OBJECT
  src/checkpoint/checkpointer.cc
  src/elastic/epoch.cc
  src/elastic/membership.cc
  src/elastic/signals.cc
  src/failure.cc
  src/flags.cc
  src/main.cc
  src/report/messages.cc
  src/trainer.cc)
target_link_libraries(gradcoord_worker_main
  PUBLIC gradcoord::trainer gradcoord::worker absl::strings
  PRIVATE gradcoord::flags)
# Optimising CLI11's templates takes far longer than it could ever save.
set_source_files_properties(src/flags.cc PROPERTIES COMPILE_OPTIONS -O0)

add_executable(gradcoord-worker)
target_link_libraries(gradcoord-worker PRIVATE gradcoord_worker_main gradcoord::trainer_cuda)
