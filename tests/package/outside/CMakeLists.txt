# A user's project. The test copies it out of the checkout, and adds step.cc and headers.cc.
cmake_minimum_required(VERSION 3.22)
project(outside LANGUAGES CXX)

find_package(gradcoord ${VERSION} REQUIRED COMPONENTS worker ${COMPONENT})

add_executable(step step.cc)
target_link_libraries(step PRIVATE gradcoord::worker)

add_executable(alone alone.cc)
target_link_libraries(alone PRIVATE gradcoord::hosting)

add_library(headers OBJECT headers.cc)
target_link_libraries(headers PRIVATE gradcoord::worker)

add_executable(host host.cc)
target_link_libraries(host
  PRIVATE gradcoord::cross_entropy gradcoord::directory_store gradcoord::server)

# Only there is CUDA enabled, so the targets above show that the package does not need it.
if(CMAKE_CUDA_COMPILER)
  add_subdirectory(cuda)
endif()
