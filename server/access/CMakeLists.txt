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

gradcoord_room(access
  SOURCES src/answers.cc src/gate.cc src/grpc.cc src/standard_services.cc src/watcher.cc
          "${descriptors}.inc"
  PUBLIC gradcoord::core absl::statusor
  PRIVATE gradcoord::credentials gRPC::grpc++ protobuf::libprotobuf Threads::Threads)
target_include_directories(gradcoord_access SYSTEM PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
