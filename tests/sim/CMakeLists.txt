add_library(gradcoord_sim STATIC
  answers.cc calls.cc plan.cc process.cc simulate.cc
  coordinator/host.cc coordinator/network.cc coordinator/rosters.cc coordinator/site.cc
  coordinator/store.cc coordinator/store_client.cc
  elastic/ledger.cc elastic/pool.cc elastic/trainee.cc
  program/launcher.cc program/model.cc
  progress/reporting_job.cc progress/reporting_worker.cc progress/script.cc)
target_link_libraries(gradcoord_sim PUBLIC gradcoord::coordinator gradcoord::session)
target_include_directories(gradcoord_sim PUBLIC ..)
# Unlike other test code, this runs for longer than it compiles.
target_compile_options(gradcoord_sim PRIVATE -O1)

add_executable(simulate main.cc)
target_link_libraries(simulate PRIVATE gradcoord_sim)

gradcoord_test(sim_test SOURCES sim_test.cc LIBRARIES gradcoord_sim)
