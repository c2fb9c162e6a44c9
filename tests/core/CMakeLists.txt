gradcoord_test(core_test
  SOURCES
    exact_sum_test.cc
    float_sum_test.cc
    shard_test.cc
    sketch_test.cc
    spikes_test.cc
    step_test.cc
    text_test.cc
    wide_float_test.cc
  LIBRARIES gradcoord::core PkgConfig::GMP)
