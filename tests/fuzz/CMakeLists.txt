option(GRADCOORD_FUZZ "Link the fuzz targets with libFuzzer, as scripts/fuzz does" OFF)

add_library(gradcoord_fuzz STATIC actor.cc calls.cc coordinator_target.cc exact_sum_target.cc)
target_link_libraries(gradcoord_fuzz
  PRIVATE gradcoord_test_support gradcoord::coordinator gradcoord::session PkgConfig::GMP)
if(GRADCOORD_FUZZ)
  target_compile_options(gradcoord_fuzz PRIVATE -O1)
endif()

gradcoord_test(fuzz_seeds_test SOURCES seeds_test.cc LIBRARIES gradcoord_fuzz)

# Without libFuzzer the hooks are still compiled, so that they cannot rot.
function(gradcoord_fuzzer name body)
  if(GRADCOORD_FUZZ)
    add_executable(${name} entry.cc)
    target_link_libraries(${name} PRIVATE gradcoord_fuzz)
    target_link_options(${name} PRIVATE -fsanitize=fuzzer)
  else()
    add_library(${name} OBJECT entry.cc)
  endif()
  target_compile_definitions(${name} PRIVATE GRADCOORD_FUZZ_TARGET=${body})
endfunction()

gradcoord_fuzzer(fuzz_exact_sum FuzzExactSum)
gradcoord_fuzzer(fuzz_coordinator FuzzCoordinator)
