add_executable(store_puppet store_puppet.cc)
target_link_libraries(store_puppet
  PRIVATE gradcoord::kubernetes absl::strings nlohmann_json::nlohmann_json)
