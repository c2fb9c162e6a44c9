# A unity build compiles all the sources of a target as one file. The templates that they share are
# then compiled once, which more than halves a first build, but an edit rebuilds the whole target.

# With no batches, a new source cannot change which others meet.
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

if(CMAKE_UNITY_BUILD AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC takes an included source for a header. The release build still gives this warning.
  add_compile_options(-Wno-subobject-linkage)
endif()

# Compiles on their own the sources with a name that clashes with another in their target.
function(gradcoord_keep_sources_apart folder)
  set(sources
    cli/src/run/program.cc
    server/observe/src/page/page.cc
    tests/core/exact_sum_test.cc
    tests/core/float_sum_test.cc
    tests/gpu/timing.cc
    tests/server/large_job_test.cc
    tests/server/takeover_test.cc
    trainer/src/report/step_log.cc)
  list(TRANSFORM sources PREPEND "${PROJECT_SOURCE_DIR}/")
  # protoc gives the tables of every file the same names.
  get_directory_property(targets DIRECTORY "${folder}" BUILDSYSTEM_TARGETS)
  foreach(target IN LISTS targets)
    get_target_property(generated ${target} SOURCES)
    list(FILTER generated INCLUDE REGEX "[.]pb[.]cc$")
    list(APPEND sources ${generated})
  endforeach()
  set_source_files_properties(${sources}
    DIRECTORY "${folder}" PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

  get_directory_property(subfolders DIRECTORY "${folder}" SUBDIRECTORIES)
  foreach(subfolder IN LISTS subfolders)
    gradcoord_keep_sources_apart("${subfolder}")
  endforeach()
endfunction()
