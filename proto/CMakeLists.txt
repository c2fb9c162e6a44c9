set(generated "${CMAKE_CURRENT_BINARY_DIR}/generated")
file(MAKE_DIRECTORY "${generated}")

set(protos values progress history round status stream coordinator saved record)
list(TRANSFORM protos PREPEND "gradcoord/v1/")
list(TRANSFORM protos APPEND ".proto" OUTPUT_VARIABLE inputs)
list(TRANSFORM protos PREPEND "${generated}/")
list(TRANSFORM protos APPEND ".pb.cc" OUTPUT_VARIABLE message_sources)
list(TRANSFORM protos APPEND ".pb.h" OUTPUT_VARIABLE message_headers)
set(service "${generated}/gradcoord/v1/coordinator.grpc.pb")

add_custom_command(
  OUTPUT ${message_sources} ${message_headers} "${service}.cc" "${service}.h"
  COMMAND protobuf::protoc -I . "--cpp_out=${generated}" ${inputs}
  COMMAND protobuf::protoc -I . "--grpc_out=${generated}"
          "--plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>"
          gradcoord/v1/coordinator.proto
  DEPENDS ${inputs}
  WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
  COMMENT "Generating the wire contract")

gradcoord_room(proto
  SOURCES src/convert.cc src/describe.cc src/hosts.cc ${message_sources}
  PUBLIC gradcoord::core protobuf::libprotobuf)
target_include_directories(gradcoord_proto SYSTEM PUBLIC "$<BUILD_INTERFACE:${generated}>")

# Apart from the messages, so that the state machines build and link without gRPC.
gradcoord_room(service
  SOURCES src/abseil_log.cc src/grpc_fork.cc src/grpc_locks.cc "${service}.cc"
  PUBLIC gradcoord::proto gRPC::grpc++
  PRIVATE absl::synchronization)
