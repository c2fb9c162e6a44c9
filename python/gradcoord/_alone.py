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
        names = _positions(len(arrays))
        exported = _arrays.export_all("the gradient", names, arrays, signed=False)
        bound = _native.Gradients(names, exported, None, use, None)
    if not hasattr(_local, "step"):
        _local.step = _native.LoneStep()
    result = StepResult(*_local.step.clip(bound, given))
    if write:
        _arrays.note_step(result, arrays)
    return result


@functools.lru_cache(maxsize=8)
def _positions(length: int) -> list[str]:
    return [str(i) for i in range(length)]
