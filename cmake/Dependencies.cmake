# Libraries that more than one room uses. A room finds the others itself.

find_package(Threads REQUIRED)
if(SKBUILD)
  # pip's users have not run the scripts that install these.
  find_package(gRPC CONFIG QUIET)
  if(NOT gRPC_FOUND)
    message(FATAL_ERROR
      "gRPC's development files are missing. Install a wheel, or on Debian or Ubuntu run:\n"
      "  apt-get install g++ pkg-config python3-dev libgrpc++-dev protobuf-compiler-grpc "
      "libprotobuf-dev libhwy-dev libcli11-dev libspdlog-dev nlohmann-json3-dev zlib1g-dev libssl-dev "
      "libcpp-httplib-dev prometheus-cpp-dev")
  endif()
endif()
find_package(absl CONFIG REQUIRED)
# Newer Protobuf ships a config that lists its Abseil libraries; Debian's has only the module.
find_package(Protobuf CONFIG QUIET)
if(Protobuf_FOUND)
  set(GRADCOORD_PROTOBUF_MODE CONFIG)
else()
  set(GRADCOORD_PROTOBUF_MODE MODULE)
  find_package(Protobuf MODULE REQUIRED)
endif()
find_package(gRPC CONFIG REQUIRED)
find_package(CLI11 CONFIG REQUIRED)
find_package(spdlog CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(PkgConfig REQUIRED)
# Debian's has only a pkg-config file, and conda-forge's only a CMake package.
find_package(httplib CONFIG QUIET)
if(NOT httplib_FOUND)
  pkg_check_modules(Httplib REQUIRED IMPORTED_TARGET cpp-httplib)
  add_library(httplib::httplib ALIAS PkgConfig::Httplib)
endif()
if(GRADCOORD_TRAINER)
  pkg_check_modules(OpenBLAS REQUIRED IMPORTED_TARGET openblas)
endif()
