"""The norm and the clip of one process's gradients."""

import functools
import threading
from collections.abc import Iterable, Mapping

from gradcoord import _arrays, _native
from gradcoord._arrays import Array, Named
from gradcoord._checks import Number
from gradcoord._settings import settings
from gradcoord._values import StepResult

_local = threading.local()


def clip(
    gradients: Iterable[Array | None] | Named,
    max_norm: Number | None = 1.0,
    epsilon: Number = 1e-6,
    *,
    write: bool = True,
) -> StepResult:
    """As `Layout.clip` on a list or dict of whole arrays, but with no coordinator and no round."""
    use = _native.Use.write if write else _native.Use.read
    given = settings(max_norm, epsilon)
    if isinstance(gradients, Mapping):
        arrays = list(gradients.values())
        bound = _arrays.bind(gradients, use)
    else:
        arrays = [gradients] if hasattr(gradients, "__dlpack__") else list(gradients)
        bound = _arrays.bind_in_place(positions(len(arrays)), arrays, use, None)
    result = StepResult(*lone_step().clip(bound, given))
    if write:
        _arrays.note_step(result, arrays)
    return result


def lone_step() -> _native.LoneStep:
    """This thread's."""
    if not hasattr(_local, "step"):
        _local.step = _native.LoneStep()
    step: _native.LoneStep = _local.step
    return step


@functools.lru_cache(maxsize=8)
def positions(length: int) -> list[str]:
    return [str(i) for i in range(length)]
