#pragma once

#include <cxxabi.h>
#include <nanobind/nanobind.h>
#include <unistd.h>

#include <string>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/status/statusor.h"
#include "gradcoord/core/error.h"

// What every call from Python needs: the GIL, signals and errors. Call these with the GIL, except
// where it says otherwise.
namespace gradcoord::python {

namespace nb = nanobind;

// An interpreter that is shutting down ends a daemon thread that asks for the GIL, as any Python
// code may. Unwinding that thread through C++ would abort the process, so if that happens inside
// `call` the thread sleeps until the process is gone.
template <typename Call>
auto OutlastingExit(const Call& call) {
  try {
    return call();
  } catch (abi::__forced_unwind&) {
    while (true) pause();
  }
}

// Releases the GIL while it lives. nanobind's own guards abort the process if a daemon thread is
// inside one at exit.
class WithoutGil {
 public:
  WithoutGil();
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil();
};

// On a thread that is inside a WithoutGil.
void TakeGil();

// Runs `call` with the GIL, on such a thread. For the same reason, call Python only through this,
// and not through nanobind's std::function.
template <typename Call>
auto WithGil(const Call& call) {
  TakeGil();
  const absl::Cleanup release = [] { PyEval_SaveThread(); };
  return OutlastingExit(call);
}

// For JobOptions::interrupted. Runs Python's signal handlers, and says whether one has raised.
bool SignalHandlerRaised();

inline std::string FromBytes(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
inline nb::bytes ToBytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }

nb::object ToException(const Error& error);
[[noreturn]] void Raise(const Error& error);
[[noreturn]] void RaiseArgument(std::string message);

// Raises what a signal handler raised, or else the status's error, if either exists.
void Check(const absl::Status& status);

template <typename T>
T Check(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

// Runs `call` without the GIL, and returns its value or raises its error.
template <typename Call>
auto Blocking(const Call& call) {
  auto result = [&] {
    const WithoutGil released;
    return call();
  }();
  return Check(std::move(result));
}

// A method to bind, which takes `Arguments` from Python and runs `method` as Blocking does.
template <typename... Arguments, typename Class, typename Method>
auto BlockingAs(Method Class::*method) {
  return [method](Class& self, Arguments... arguments) {
    return Blocking([&] { return (self.*method)(std::forward<Arguments>(arguments)...); });
  };
}

// The same, where nanobind can convert to the method's own parameters.
template <typename Result, typename Class, typename... Arguments>
auto BlockingMethod(Result (Class::*method)(Arguments...)) {
  return BlockingAs<Arguments...>(method);
}

// Holds an object that takes one call at a time, or raises if a call holds it already.
class Turn {
 public:
  Turn(const void* object, const char* what);
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn();

 private:
  const void* object_;
};

}  // namespace gradcoord::python
