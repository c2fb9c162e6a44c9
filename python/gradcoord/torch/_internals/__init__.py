"""Every private name of torch, and every difference between its releases.

A name that is missing is either another way of doing the job, or an error that names the releases
to use. It is never a default. Each module lists the names that it needs, and checks them once.
"""

from gradcoord.torch._internals import groups, modules, names, recorder, tensors


def check() -> None:
    """Raises unless torch has what every Stepper and guard needs. Engines check their own."""
    names.check_release()
    for module in (groups, modules, recorder, tensors):
        module.check()
