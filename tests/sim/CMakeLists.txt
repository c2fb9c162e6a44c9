add_library(gradcoord_sim STATIC
  answers.cc calls.cc host.cc launcher.cc ledger.cc model.cc network.cc plan.cc pool.cc process.cc
  rosters.cc simulate.cc site.cc store.cc store_client.cc trainee.cc)
target_link_libraries(gradcoord_sim PUBLIC gradcoord::coordinator gradcoord::session)
target_include_directories(gradcoord_sim PUBLIC ..)
# Unlike other test code, this runs for longer than it compiles.
target_compile_options(gradcoord_sim PRIVATE -O1)

add_executable(simulate main.cc)
target_link_libraries(simulate PRIVATE gradcoord_sim)

gradcoord_test(sim_test SOURCES sim_test.cc LIBRARIES gradcoord_sim)
