gradcoord_test(trainer_test
  SOURCES checkpoint_test.cc data_test.cc held_state_test.cc model_test.cc report_test.cc
  LIBRARIES gradcoord::trainer)
gradcoord_test(trainer_engine_test SOURCES engine_test.cc LIBRARIES gradcoord::trainer)
