# Finds every library, so that one message can name all those that are missing.

# Some libraries ask for this later. Unset here, the flags would change at the second configuring.
set(THREADS_PREFER_PTHREAD_FLAG ON)
find_package(Threads REQUIRED)
find_package(PkgConfig QUIET)
gradcoord_needs(pkg-config PKG_CONFIG_FOUND)

find_package(absl CONFIG QUIET)
gradcoord_needs(Abseil absl_FOUND)

# Newer Protobuf ships a config that lists its Abseil libraries; Debian's has only the module.
find_package(Protobuf CONFIG QUIET)
if(Protobuf_FOUND)
  set(GRADCOORD_PROTOBUF_MODE CONFIG)
else()
  set(GRADCOORD_PROTOBUF_MODE MODULE)
  find_package(Protobuf MODULE QUIET)
endif()
gradcoord_needs(Protobuf Protobuf_FOUND AND TARGET protobuf::protoc)

# Debian packages gRPC's plugin apart, and without it gRPC's config stops CMake on the spot.
find_program(grpc_plugin grpc_cpp_plugin NO_CACHE)
if(grpc_plugin OR gRPC_DIR OR gRPC_ROOT OR DEFINED ENV{gRPC_ROOT} OR NOT EXISTS /usr/include/grpc)
  find_package(gRPC CONFIG QUIET)
endif()
gradcoord_needs(gRPC gRPC_FOUND)

find_package(hwy CONFIG QUIET)
gradcoord_needs(Highway hwy_FOUND)
find_package(CLI11 CONFIG QUIET)
gradcoord_needs(CLI11 CLI11_FOUND)
find_package(spdlog CONFIG QUIET)
gradcoord_needs(spdlog spdlog_FOUND)
find_package(nlohmann_json CONFIG QUIET)
gradcoord_needs(nlohmann-json nlohmann_json_FOUND)
find_package(ZLIB QUIET)
gradcoord_needs(zlib ZLIB_FOUND)
find_package(OpenSSL QUIET)
gradcoord_needs(OpenSSL OPENSSL_FOUND)

# Debian's has only a pkg-config file, and conda-forge's only a CMake package.
find_package(httplib CONFIG QUIET)
if(NOT httplib_FOUND)
  pkg_check_modules(Httplib QUIET IMPORTED_TARGET cpp-httplib)
  if(Httplib_FOUND)
    add_library(httplib::httplib ALIAS PkgConfig::Httplib)
  endif()
endif()
gradcoord_needs(cpp-httplib TARGET httplib::httplib)

# Its CMake package would also want a web server and libcurl, which its core does not use.
pkg_check_modules(Prometheus QUIET IMPORTED_TARGET prometheus-cpp-core)
gradcoord_needs(prometheus-cpp Prometheus_FOUND)

if(GRADCOORD_PYTHON)
  set(Python_EXECUTABLE "${GRADCOORD_PYTHON}")
  # Apart, because an interpreter that is too old is not a missing package.
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
  find_package(Python 3.11 QUIET COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
  gradcoord_needs("Python headers" Python_FOUND)
endif()

if(GRADCOORD_TRAINER)
  pkg_check_modules(OpenBLAS QUIET IMPORTED_TARGET openblas)
  gradcoord_needs(OpenBLAS OpenBLAS_FOUND)
  find_path(GLOO_INCLUDE_DIR gloo/context.h)
  find_library(GLOO_LIBRARY gloo)
  gradcoord_needs(Gloo GLOO_INCLUDE_DIR AND GLOO_LIBRARY)
endif()

if(GRADCOORD_TESTS)
  find_package(GTest CONFIG QUIET)
  gradcoord_needs(GoogleTest TARGET GTest::gmock)
  # GMP's rationals are the reference that the exact arithmetic is tested against.
  pkg_check_modules(GMP QUIET IMPORTED_TARGET gmpxx)
  gradcoord_needs(GMP GMP_FOUND)
endif()

if(GRADCOORD_BENCHMARKS)
  find_package(benchmark CONFIG QUIET)
  gradcoord_needs("Google Benchmark" benchmark_FOUND)
endif()

gradcoord_stop_if_missing()
