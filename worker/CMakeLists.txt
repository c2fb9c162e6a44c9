gradcoord_room(worker
  SOURCES
    src/accumulation.cc
    src/accumulation_places.cc
    src/accumulator.cc
    src/binding.cc
    src/context.cc
    src/group.cc
    src/group_losses.cc
    src/job.cc
    src/layout.cc
    src/layout_file.cc
    src/lone_step.cc
    src/loss.cc
    src/saved_file.cc
    src/stepper.cc
    src/tensor_set.cc
    src/threads.cc
    src/window.cc
    src/window_file.cc
  PUBLIC gradcoord::client gradcoord::kernels absl::function_ref
  PRIVATE absl::cleanup ZLIB::ZLIB)

if(NOT GRADCOORD_TRAINER)
  return()
endif()

# Apart from the rest, so that a worker with its own losses needs no BLAS.
gradcoord_room(cross_entropy
  SOURCES src/cross_entropy.cc src/targets.cc
  PUBLIC gradcoord::worker
  PRIVATE $<BUILD_INTERFACE:PkgConfig::OpenBLAS> $<INSTALL_INTERFACE:PkgConfig::gradcoord_openblas>)
if(NOT GRADCOORD_SANITIZE)
  # At -O2 GCC leaves the loops over classes scalar.
  set_source_files_properties(src/cross_entropy.cc PROPERTIES COMPILE_OPTIONS -O3)
endif()
