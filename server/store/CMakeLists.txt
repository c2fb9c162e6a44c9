gradcoord_room(leadership
  SOURCES archive.cc elector.cc tenure.cc
  PUBLIC gradcoord::coordinator absl::statusor Threads::Threads)

gradcoord_room(directory_store
  SOURCES directory_store.cc files.cc sealed.cc
  PUBLIC gradcoord::coordinator absl::statusor
  PRIVATE absl::cleanup absl::strings OpenSSL::Crypto)
