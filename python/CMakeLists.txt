execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)

# The stable ABI applies where pyproject.toml asks for it. The domain keeps nanobind from sharing
# its state with other extensions, which may be on another C++ runtime than the wheel's.
nanobind_add_module(_native NB_STATIC NB_SUPPRESS_WARNINGS STABLE_ABI NB_DOMAIN gradcoord
  src/arrays.cc
  src/bind_accumulator.cc
  src/bind_agreement.cc
  src/bind_checkpoints.cc
  src/bind_group.cc
  src/bind_job.cc
  src/bind_limits.cc
  src/bind_members.cc
  src/bind_progress.cc
  src/bind_queued.cc
  src/bind_steps.cc
  src/bind_window.cc
  src/calls.cc
  src/module.cc
  src/torch_tensors.cc)
target_link_libraries(_native PRIVATE gradcoord::hosting absl::cleanup absl::str_format)
target_link_options(_native PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
get_directory_property(nanobind_library BUILDSYSTEM_TARGETS)
list(FILTER nanobind_library INCLUDE REGEX "^nanobind")
target_compile_options(${nanobind_library} PRIVATE -w)

# The package as a wheel lays it out, with the extension's stub for mypy.
set(package "${CMAKE_CURRENT_BINARY_DIR}/gradcoord")
set_target_properties(_native PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${package}")
nanobind_add_stub(_native_stub MODULE _native OUTPUT "${package}/_native.pyi"
  PYTHON_PATH "${package}" DEPENDS _native)

if(SKBUILD)
  install(FILES "${package}/_native.pyi" DESTINATION gradcoord)
  install(TARGETS _native LIBRARY DESTINATION gradcoord)
  install(TARGETS gradcoord RUNTIME DESTINATION gradcoord/bin)
  return()
endif()

# Its Python files are links to the sources, so that an edit needs no build.
add_dependencies(_native gradcoord)
file(MAKE_DIRECTORY "${package}")
file(GLOB old_links "${package}/*.py")
if(IS_SYMLINK "${package}/_native.pyi")
  list(APPEND old_links "${package}/_native.pyi")
endif()
file(REMOVE "${package}/bin" ${old_links})
file(CREATE_LINK "${PROJECT_BINARY_DIR}/bin" "${package}/bin" SYMBOLIC)
file(GLOB sources CONFIGURE_DEPENDS gradcoord/*.py gradcoord/py.typed
  gradcoord/_connect gradcoord/torch)
foreach(source IN LISTS sources)
  cmake_path(GET source FILENAME name)
  file(CREATE_LINK "${source}" "${package}/${name}" SYMBOLIC)
endforeach()

# pyproject.toml's entry point, where torchrun finds it with this folder on PYTHONPATH.
set(metadata "${CMAKE_CURRENT_BINARY_DIR}/gradcoord.dist-info")
file(CONFIGURE OUTPUT "${metadata}/METADATA"
  CONTENT "Metadata-Version: 2.1\nName: gradcoord\nVersion: ${PROJECT_VERSION}\n")
file(CONFIGURE OUTPUT "${metadata}/entry_points.txt"
  CONTENT "[torchrun.handlers]\ngradcoord = gradcoord._connect.torchrun:creator\n")
