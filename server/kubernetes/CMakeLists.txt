gradcoord_room(kubernetes
  SOURCES
    src/api_client.cc src/cluster.cc src/kubernetes_store.cc src/kubernetes_workload.cc
    src/objects.cc
  PUBLIC gradcoord::coordinator absl::statusor
  PRIVATE gradcoord::credentials absl::strings absl::time nlohmann_json::nlohmann_json
          OpenSSL::SSL httplib::httplib)
