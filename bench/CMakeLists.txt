find_package(benchmark CONFIG REQUIRED)

add_executable(gradcoord-bench-kernels gradients.cc kernels_bench.cc plain_passes.cc)
target_link_libraries(gradcoord-bench-kernels
  PRIVATE gradcoord::kernels benchmark::benchmark Threads::Threads)
