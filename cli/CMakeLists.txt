add_subdirectory(flags)

# The parts that only write text, which are tested without a process.
add_library(gradcoord_cli_text STATIC
  src/status/history.cc
  src/status/json.cc
  src/status/report.cc)
target_include_directories(gradcoord_cli_text PUBLIC src)
target_link_libraries(gradcoord_cli_text
  PUBLIC gradcoord::proto absl::strings
  PRIVATE gradcoord::observe absl::str_format absl::time nlohmann_json::nlohmann_json)

add_executable(gradcoord
  src/coordinator.cc
  src/drain.cc
  src/logging.cc
  src/main.cc
  src/messages.cc
  src/run/master_port.cc
  src/run/outcome.cc
  src/run/process_tree.cc
  src/run/program.cc
  src/run/run.cc
  src/run/spawn.cc
  src/run/worker_parent.cc
  src/serve.cc
  src/signals.cc
  src/status/status.cc)
target_link_libraries(gradcoord PRIVATE
  gradcoord_cli_text gradcoord::access gradcoord::client gradcoord::directory_store
  gradcoord::flags gradcoord::kernels gradcoord::kubernetes gradcoord::observe gradcoord::server
  absl::statusor absl::time nlohmann_json::nlohmann_json spdlog::spdlog)

# Optimising these libraries' templates takes far longer than it could ever save.
set_source_files_properties(src/logging.cc src/main.cc src/messages.cc src/status/json.cc
  PROPERTIES COMPILE_OPTIONS -O0)
