# What the command lines of `gradcoord` and `gradcoord-worker` share.
gradcoord_room(flags
  SOURCES src/units.cc
  PUBLIC gradcoord::core absl::strings CLI11::CLI11
  PRIVATE absl::time)
