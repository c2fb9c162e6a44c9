find_package(benchmark CONFIG REQUIRED)

add_executable(gradcoord-bench-kernels gradients.cc kernels_bench.cc plain_passes.cc)
target_link_libraries(gradcoord-bench-kernels
  PRIVATE gradcoord::kernels benchmark::benchmark Threads::Threads)

add_executable(gradcoord-bench-head head_bench.cc)
target_link_libraries(gradcoord-bench-head PRIVATE gradcoord::cross_entropy)
