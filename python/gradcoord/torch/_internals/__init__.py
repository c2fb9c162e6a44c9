"""Every private name of torch and its trainers, and every difference between releases.

A name that is missing is either another way of doing the job, or an error that names the releases
to use. It is never a default. Each module lists the names that it needs.
"""

import functools

from gradcoord.torch._internals import autograd, groups, modules, names, recorder, tensors


def check() -> None:
    """Raises unless torch has what every Stepper and guard needs. Engines check their own."""
    _check_once(tensors.has_dtensors())


@functools.cache
def _check_once(_has_dtensors: bool) -> None:
    """And once more after DTensor's module is imported."""
    names.check_release()
    for module in (autograd, groups, modules, recorder, tensors):
        module.check()
