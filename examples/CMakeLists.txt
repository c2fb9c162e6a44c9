add_executable(gradcoord-example-step step.cc)
target_link_libraries(gradcoord-example-step PRIVATE gradcoord::worker)
