#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "gradcoord/core/error.h"

// What every call from Python needs: the GIL, signals and errors.
namespace gradcoord::python {

namespace nb = nanobind;

// Releases the GIL while it lives.
class WithoutGil {
 public:
  WithoutGil();
  WithoutGil(const WithoutGil&) = delete;
  WithoutGil& operator=(const WithoutGil&) = delete;
  ~WithoutGil();

 private:
  friend class WithGil;
  WithoutGil* outer_;
  PyThreadState* state_;
};

// Takes the GIL back, on a thread that is inside a WithoutGil.
class WithGil {
 public:
  WithGil();
  WithGil(const WithGil&) = delete;
  WithGil& operator=(const WithGil&) = delete;
  ~WithGil();
};

// For JobOptions::interrupted. Runs Python's signal handlers, and says whether one has raised.
bool SignalHandlerRaised();

inline std::string FromBytes(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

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

// Holds an object that takes one call at a time. The GIL guards the flag.
class Turn {
 public:
  Turn(bool& busy, const char* what);
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
  ~Turn() { busy_ = false; }

 private:
  bool& busy_;
};

}  // namespace gradcoord::python
