#pragma once

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <utility>

#include "arrays.h"
#include "calls.h"
#include "gradcoord/worker/window_totals.h"

// The parts of gradcoord._native. They only convert: gradcoord/_native.pyi lists them, and the
// Python package checks arguments and gives them their public shape.
namespace gradcoord::python {

struct BoundLayout {
  explicit BoundLayout(Layout declared);

  Layout layout;
  Padded padded;
  bool busy = false;  // It, or an accumulator that is bound to it, is in a call.
};

// The fields of gradcoord's class of that name, in order.
nb::tuple ToTuple(const StepResult& result);
nb::tuple ToTuple(const AccumulatorStats& stats);

void BindSteps(nb::module_& module);
void BindWindow(nb::module_& module);
void BindAccumulator(nb::module_& module);
void BindCheckpoints(nb::module_& module);
void BindJob(nb::module_& module);
void BindServer(nb::module_& module);

}  // namespace gradcoord::python
