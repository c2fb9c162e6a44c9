#pragma once

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "arrays.h"
#include "calls.h"
#include "gradcoord/client/reporter.h"
#include "gradcoord/worker/window_totals.h"

// The parts of gradcoord._native, from which the build makes its stub. They only convert: the
// Python package checks the types of arguments, and gives calls their public shape.
namespace gradcoord::python {

// The fields of gradcoord's class of that name, in order.
nb::tuple ToTuple(const StepResult& result);
nb::tuple ToTuple(const AccumulatorStats& stats);

// The frames of a Python thread, innermost first. Call it only while another holds the GIL for
// long.
std::string StackWithoutGil(uint64_t thread);

void BindProgress(nb::module_& module);
void BindSteps(nb::module_& module);
void BindQueued(nb::module_& module);  // After BindSteps, to whose classes it adds.
void BindLimits(nb::module_& module);
void BindMembers(nb::module_& module);
void BindWindow(nb::module_& module);
void BindAccumulator(nb::module_& module);
void BindCheckpoints(nb::module_& module);
void BindGroup(nb::module_& module);
void BindJob(nb::module_& module);

}  // namespace gradcoord::python
