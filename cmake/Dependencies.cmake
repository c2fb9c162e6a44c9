# Libraries that more than one room uses. A room finds the others itself.

find_package(Threads REQUIRED)
find_package(absl CONFIG REQUIRED)
# Newer Protobuf ships a config that lists its Abseil libraries; Debian's has only the module.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_package(Protobuf REQUIRED)
endif()
find_package(gRPC CONFIG REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(OpenBLAS REQUIRED IMPORTED_TARGET openblas)
find_package(CLI11 CONFIG REQUIRED)
find_package(spdlog CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
