find_package(ZLIB REQUIRED)

gradcoord_room(worker
  SOURCES
    src/binding.cc
    src/context.cc
    src/group.cc
    src/job.cc
    src/layout.cc
    src/layout_file.cc
    src/saved_file.cc
    src/stepper.cc
  PUBLIC gradcoord::client gradcoord::kernels
  PRIVATE ZLIB::ZLIB)
