gradcoord_room(worker
  SOURCES
    src/binding.cc
    src/context.cc
    src/group.cc
    src/job.cc
    src/layout.cc
    src/stepper.cc
  PUBLIC gradcoord::client gradcoord::kernels)
