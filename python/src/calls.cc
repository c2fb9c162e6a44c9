#include "calls.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <vector>

#include "gradcoord/client/status.h"

namespace gradcoord::python {
namespace {

// This thread's, from when it last released the GIL.
thread_local PyThreadState* thread_state = nullptr;

// The objects that a Turn holds. The GIL guards it.
std::vector<const void*> in_use;

}  // namespace

WithoutGil::WithoutGil() { thread_state = PyEval_SaveThread(); }

WithoutGil::~WithoutGil() { TakeGil(); }

void TakeGil() {
  OutlastingExit([] { PyEval_RestoreThread(thread_state); });
}

bool SignalHandlerRaised() {
  return WithGil([] { return PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0; });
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
  const auto kind = IsInvalidArgument(status) ? ErrorKind::kArgument : ErrorKind::kUnavailable;
  Raise(ErrorOf(status).value_or(Error{kind, std::string{status.message()}}));
}

Turn::Turn(const void* object, const char* what) : object_(object) {
  if (std::ranges::count(in_use, object) > 0) {
    RaiseArgument(std::string("this ") + what + " is already in a call; it takes one at a time");
  }
  in_use.push_back(object);
}

Turn::~Turn() { std::erase(in_use, object_); }

}  // namespace gradcoord::python
