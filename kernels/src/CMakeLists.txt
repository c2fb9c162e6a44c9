# The interface, and what every back end checks. It needs no library, so scripts/gpu-check uses it.
add_library(gradcoord_backend STATIC backend.cc)
add_library(gradcoord::backend ALIAS gradcoord_backend)
target_include_directories(gradcoord_backend
  PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/../include>" PRIVATE ..)
target_link_libraries(gradcoord_backend PUBLIC gradcoord::core)
