# What `cmake --install` lays out: the programs, and the package for find_package(gradcoord).

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(programs gradcoord)
# What users link, and then what those need.
set(rooms worker hosting server directory_store
  access backend client coordinator core credentials cuda kernels leadership proto service session)
if(GRADCOORD_TRAINER)
  list(APPEND programs gradcoord-worker)
  list(APPEND rooms cross_entropy)
endif()

# So that they still find libraries that are outside the system's folders.
set_target_properties(${programs} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS ${programs})

target_compile_features(gradcoord_core INTERFACE cxx_std_20)
foreach(room IN LISTS rooms)
  get_target_property(target gradcoord::${room} ALIASED_TARGET)
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${room})
  install(TARGETS ${target} EXPORT gradcoord INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
endforeach()

foreach(folder IN ITEMS client core credentials kernels proto server server/access server/store worker
    worker/hosting)
  install(DIRECTORY ${folder}/include/gradcoord TYPE INCLUDE FILES_MATCHING PATTERN *.h)
endforeach()
install(DIRECTORY "${PROJECT_BINARY_DIR}/proto/generated/gradcoord" proto/gradcoord TYPE INCLUDE
  FILES_MATCHING PATTERN *.pb.h PATTERN *.proto)

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/gradcoord")
install(EXPORT gradcoord
  NAMESPACE gradcoord:: FILE gradcoordTargets.cmake DESTINATION "${package_folder}")

# Abseil has a version only in its long-term releases.
foreach(name IN ITEMS absl Protobuf gRPC)
  if(${name}_VERSION)
    set(same_${name} "${${name}_VERSION} EXACT")
  endif()
endforeach()
if(GRADCOORD_NVCC)
  set(cuda_release "${CUDAToolkit_VERSION_MAJOR}.${CUDAToolkit_VERSION_MINOR}")
endif()
configure_file(cmake/gradcoordConfig.cmake.in package/gradcoordConfig.cmake @ONLY)
write_basic_package_version_file(package/gradcoordConfigVersion.cmake
  COMPATIBILITY SameMinorVersion)
install(DIRECTORY "${PROJECT_BINARY_DIR}/package/" DESTINATION "${package_folder}")
