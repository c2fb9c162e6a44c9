#pragma once

#include <cstdio>
#include <cstdlib>

// Stops the process on a broken invariant, in every build type. Bad input returns an error instead.
#define GRADCOORD_CHECK(condition)                                                           \
  do {                                                                                       \
    if (!(condition)) [[unlikely]] {                                                         \
      std::fprintf(stderr, "%s:%d: invariant broken: %s\n", __FILE__, __LINE__, #condition); \
      std::abort();                                                                          \
    }                                                                                        \
  } while (false)
