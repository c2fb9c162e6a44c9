# Apart from `worker`, so that a program that always has an address links no coordinator.
gradcoord_room(hosting
  SOURCES hosting.cc
  PUBLIC gradcoord::worker
  PRIVATE gradcoord::access gradcoord::credentials gradcoord::server absl::strings
    $<BUILD_INTERFACE:nlohmann_json::nlohmann_json>)
