gradcoord_room(leadership
  SOURCES elector.cc record_writer.cc store_threads.cc
  PUBLIC gradcoord::coordinator absl::statusor Threads::Threads)

gradcoord_room(directory_store
  SOURCES directory_store.cc sealed.cc staging.cc
  PUBLIC gradcoord::coordinator absl::statusor
  PRIVATE gradcoord::credentials absl::cleanup absl::strings)
