#include "calls.h"

#include <cxxabi.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "gradcoord/client/status.h"

namespace gradcoord::python {
namespace {

thread_local WithoutGil* innermost = nullptr;

// The objects that a Turn holds. The GIL guards it.
std::vector<const void*> in_use;

// An interpreter that is shutting down ends a daemon thread that asks for the GIL. Unwinding that
// thread through C++ would abort the process, so it sleeps until the process is gone.
void TakeGil(PyThreadState* state) {
  try {
    PyEval_RestoreThread(state);
  } catch (abi::__forced_unwind&) {
    while (true) pause();
  }
}

}  // namespace

WithoutGil::WithoutGil() : outer_(std::exchange(innermost, this)), state_(PyEval_SaveThread()) {}

WithoutGil::~WithoutGil() {
  innermost = outer_;
  TakeGil(state_);
}

WithGil::WithGil() { TakeGil(innermost->state_); }

WithGil::~WithGil() { PyEval_SaveThread(); }

bool SignalHandlerRaised() {
  const WithGil held;
  return PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0;
}

nb::object ToException(const Error& error) {
  return nb::module_::import_("gradcoord._errors")
      .attr(ErrorKindName(error.kind))(error.message, error.ranks);
}

void Raise(const Error& error) {
  const nb::object exception = ToException(error);
  PyErr_SetObject(exception.type().ptr(), exception.ptr());
  throw nb::python_error();
}

void RaiseArgument(std::string message) { Raise({ErrorKind::kArgument, std::move(message)}); }

void Check(const absl::Status& status) {
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  if (status.ok()) return;
  Raise(ErrorOf(status).value_or(Error{ErrorKind::kUnavailable, std::string{status.message()}}));
}

Turn::Turn(const void* object, const char* what) : object_(object) {
  if (std::ranges::count(in_use, object) > 0) {
    RaiseArgument(std::string("this ") + what + " is already in a call; it takes one at a time");
  }
  in_use.push_back(object);
}

Turn::~Turn() { std::erase(in_use, object_); }

}  // namespace gradcoord::python
