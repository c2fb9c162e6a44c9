#pragma once

#include <cfenv>

namespace gradcoord::kernels {

// While it lives, this thread rounds to nearest, keeps subnormals and traps nothing. Afterwards the
// thread has its own mode and exception flags back.
//
// A compiler may move inlined arithmetic past it, so do the work in a call through a pointer.
class DefaultFloatMode {
 public:
  DefaultFloatMode() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;
  ~DefaultFloatMode() { std::fesetenv(&saved_); }

 private:
  std::fenv_t saved_{};
};

}  // namespace gradcoord::kernels
