enable_language(CUDA)

add_executable(clip clip.cu)
target_link_libraries(clip PRIVATE gradcoord::worker)
