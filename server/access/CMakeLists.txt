# What reflection serves. Unlike the descriptors in generated code, these keep their comments.
file(GLOB protos CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/proto/gradcoord/v1/*.proto")
set(descriptors "${CMAKE_CURRENT_BINARY_DIR}/descriptors")
add_custom_command(
  OUTPUT "${descriptors}.inc"
  COMMAND protobuf::protoc -I proto -I "${PROJECT_SOURCE_DIR}/proto" --include_imports
          --include_source_info "--descriptor_set_out=${descriptors}.bin"
          gradcoord/v1/coordinator.proto grpc/health/v1/health.proto
  COMMAND "${CMAKE_COMMAND}" "-DINPUT=${descriptors}.bin" "-DOUTPUT=${descriptors}.inc"
          -P Embed.cmake
  DEPENDS ${protos} proto/grpc/health/v1/health.proto Embed.cmake
  BYPRODUCTS "${descriptors}.bin"
  WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
  COMMENT "Generating the descriptors for reflection")

set(messages "${CMAKE_CURRENT_BINARY_DIR}/gradcoord/access/reflection.pb")
add_custom_command(
  OUTPUT "${messages}.cc" "${messages}.h"
  COMMAND protobuf::protoc -I proto "--cpp_out=${CMAKE_CURRENT_BINARY_DIR}"
          gradcoord/access/reflection.proto
  DEPENDS proto/gradcoord/access/reflection.proto
  WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
  COMMENT "Generating the messages of reflection")

gradcoord_room(access
  SOURCES src/gate.cc src/grpc.cc src/reflection.cc src/standard_services.cc src/watcher.cc
          "${descriptors}.inc" "${messages}.cc"
  PUBLIC gradcoord::core absl::statusor
  PRIVATE gradcoord::credentials absl::strings absl::synchronization gRPC::grpc++
          protobuf::libprotobuf Threads::Threads)
target_include_directories(gradcoord_access SYSTEM PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
