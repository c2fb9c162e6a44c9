add_executable(puppet main.cc)
target_link_libraries(puppet PRIVATE gradcoord::worker absl::strings nlohmann_json::nlohmann_json)
