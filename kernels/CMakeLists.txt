add_subdirectory(src)
add_subdirectory(cuda)

gradcoord_room(kernels
  SOURCES
    cpu/cpu_backend.cc
    cpu/instruction_sets.cc
    cpu/portable.cc
    cpu/thread_pool.cc
    src/backends.cc
    src/projections.cc
    src/threads.cc
  PUBLIC gradcoord::backend gradcoord::cuda
  PRIVATE absl::strings hwy::hwy Threads::Threads ${CMAKE_DL_LIBS})
# Highway includes a source file again for each instruction set, by a path from this folder.
target_include_directories(gradcoord_kernels PRIVATE "${CMAKE_CURRENT_SOURCE_DIR}")
