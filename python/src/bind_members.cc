// What a Stepper asks of every module of its model, twice a step.

#include "bindings.h"

namespace gradcoord::python {
namespace {

// `noted` has dictionaries, each followed by the values that it had, which are no dictionaries.
// Only addresses are compared. Python would also touch each value, and by then none is in the
// cache.
bool HaveSameValues(const nb::list& noted) {
  const auto size = static_cast<Py_ssize_t>(noted.size());
  for (Py_ssize_t next = 0; next < size;) {
    PyObject* dictionary = PyList_GetItem(noted.ptr(), next++);
    if (PyDict_Check(dictionary) == 0) return false;  // The one before has lost a value.
    PyObject* value = nullptr;
    for (Py_ssize_t place = 0; PyDict_Next(dictionary, &place, nullptr, &value) != 0;) {
      if (next == size || PyList_GetItem(noted.ptr(), next++) != value) return false;
    }
  }
  return true;
}

}  // namespace

void BindMembers(nb::module_& module) { module.def("have_same_values", &HaveSameValues); }

}  // namespace gradcoord::python
