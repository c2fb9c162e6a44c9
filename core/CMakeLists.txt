gradcoord_room(core SOURCES
  src/address.cc
  src/arguments.cc
  src/elementwise_sum.cc
  src/error.cc
  src/exact_sum.cc
  src/files.cc
  src/network.cc
  src/ranks_by_claim.cc
  src/shard.cc
  src/sketch.cc
  src/socket_address.cc
  src/spikes.cc
  src/step.cc
  src/text.cc
  src/version.cc
  src/wide_float.cc)
set_source_files_properties(src/version.cc
  PROPERTIES COMPILE_DEFINITIONS GRADCOORD_VERSION="${PROJECT_VERSION}")
