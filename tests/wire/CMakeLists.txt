gradcoord_test(wire_test
  SOURCES crowd_test.cc raw_stream.cc requests_test.cc resources_test.cc
  LIBRARIES gradcoord::server gradcoord::worker gRPC::grpc++
  LABEL threaded)
