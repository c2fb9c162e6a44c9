add_library(gradcoord_access INTERFACE)
add_library(gradcoord::access ALIAS gradcoord_access)
target_include_directories(gradcoord_access INTERFACE include)
