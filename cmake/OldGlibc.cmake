# What the `gradcoord` command needs in order to build on glibc 2.28.

include(CheckCXXSymbolExists)

# cpp-httplib may call this, which has a library of its own before 2.34.
check_cxx_symbol_exists(getaddrinfo_a netdb.h GRADCOORD_HAS_GETADDRINFO_A)
if(NOT GRADCOORD_HAS_GETADDRINFO_A)
  target_link_libraries(gradcoord_kubernetes PRIVATE anl)
  target_link_libraries(gradcoord_observe PRIVATE anl)
endif()

# Before 2.32 there is only the table of the signals' names.
check_cxx_symbol_exists(sigabbrev_np string.h GRADCOORD_HAS_SIGABBREV_NP)
if(NOT GRADCOORD_HAS_SIGABBREV_NP)
  file(CONFIGURE OUTPUT old_glibc.h CONTENT [[
#include <signal.h>
extern "C" const char* const sys_sigabbrev[NSIG];
inline const char* sigabbrev_np(int n) { return n > 0 && n < NSIG ? sys_sigabbrev[n] : nullptr; }
]])
  set_property(SOURCE cli/src/signals.cc TARGET_DIRECTORY gradcoord
    APPEND PROPERTY COMPILE_OPTIONS -include "${PROJECT_BINARY_DIR}/old_glibc.h")
endif()
