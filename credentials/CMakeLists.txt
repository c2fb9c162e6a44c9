# Token and PEM files, which the coordinator and the workers read alike.
gradcoord_room(credentials
  SOURCES src/file.cc src/pem.cc src/self_signed.cc src/stray_lines.cc src/token_file.cc
  PUBLIC gradcoord::core absl::statusor absl::strings OpenSSL::SSL)
