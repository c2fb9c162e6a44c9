# gradcoord_room(NAME SOURCES ... [PUBLIC ...] [PRIVATE ...])
#
# Defines the library gradcoord::NAME. Its only include root is its own include/ folder, so
# including a room that it does not link fails the build.
function(gradcoord_room name)
  cmake_parse_arguments(ROOM "" "" "SOURCES;PUBLIC;PRIVATE" ${ARGN})
  add_library(gradcoord_${name} STATIC ${ROOM_SOURCES})
  add_library(gradcoord::${name} ALIAS gradcoord_${name})
  target_include_directories(gradcoord_${name}
    PUBLIC "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>")
  target_link_libraries(gradcoord_${name} PUBLIC ${ROOM_PUBLIC} PRIVATE ${ROOM_PRIVATE})
endfunction()
