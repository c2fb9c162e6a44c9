gradcoord_test(cli_test
  SOURCES status_report_test.cc units_test.cc
  LIBRARIES gradcoord_cli_text gradcoord::flags)
