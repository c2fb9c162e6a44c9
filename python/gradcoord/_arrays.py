"""Users' arrays as the extension takes them, with no copy."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from gradcoord import _checks, _native
from gradcoord._errors import ArgumentError, describe


class Array(Protocol):
    """Anything that speaks DLPack, such as a NumPy array or a torch tensor.

    One that is to be written must also take `max_version`, with which it says that it can be.
    """

    def __dlpack__(self) -> Any: ...  # noqa: ANN401


Named = Mapping[str, Array | None]


def is_torch_type(kind: type) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(kind, torch.Tensor)


def torch_stream(device: int) -> int:
    """For the extension: torch's current stream on that GPU."""
    torch = sys.modules.get("torch")
    return 0 if torch is None else int(torch.cuda.current_stream(device).cuda_stream)


def torch_capsule() -> object:
    """For the extension: a sample by which to tell torch's capsules from others."""
    torch = sys.modules.get("torch")
    return torch and torch.utils.dlpack.to_dlpack(torch.empty(0, device="cpu"))


def _unchanged(array: object) -> object:
    return array


def _refuse_wrapper(array: object) -> object:
    remedy = "Give its to_local()" if hasattr(array, "to_local") else "Give a plain tensor"
    raise ArgumentError(f"a {type(array).__name__} has no memory of its own. {remedy}")


def _refuse_masked(array: object) -> object:
    raise ArgumentError("a masked array's mask would be ignored. Give its filled(0)")


@functools.lru_cache(maxsize=64)
def _exporter(kind: type[Any]) -> Callable[[Any], object]:
    torch = sys.modules.get("torch")
    if torch is None or not issubclass(kind, torch.Tensor):
        masked = sys.modules.get("numpy.ma")
        return _refuse_masked if masked and issubclass(kind, masked.MaskedArray) else _unchanged
    # Such a tensor would export a null or stray pointer.
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return _refuse_wrapper
    # Several times as fast as __dlpack__, and it takes a tensor that requires a gradient.
    to_dlpack: Callable[[Any], object] = torch.utils.dlpack.to_dlpack
    return to_dlpack


def export(label: str, array: Any) -> object:  # noqa: ANN401
    """For a call that depends on each element's sign."""
    try:
        if is_torch_type(type(array)) and array.is_neg():
            raise ArgumentError("it is a lazily negated view. Give its resolve_neg()")
        return _exporter(type(array))(array)  # type: ignore[arg-type]
    except Exception as error:
        reason = describe(error).partition("\n")[0]
        raise ArgumentError(f"{label} cannot be shared: {reason}") from error


def export_all(what: str, names: list[str], arrays: list[Any], signed: bool) -> list[object]:
    """Unless `signed` a negated view will do, as it does for measuring and scaling in place."""
    if not signed:
        try:
            return [_exporter(type(array))(array) for array in arrays]  # type: ignore[arg-type]
        except Exception:
            pass  # The slower way names the array.
    return [export(f'{what} of "{n}"', array) for n, array in zip(names, arrays, strict=True)]


def bind(
    gradients: Named,
    use: _native.Use,
    out: Named | None = None,
    layout: _native.Layout | None = None,
) -> _native.Gradients:
    if not isinstance(gradients, Mapping):
        raise _checks.wrong("`gradients`", gradients, "a dict of arrays by name")
    names = _checks.texts("a gradient's name", list(gradients))
    outs = None
    if out is not None:
        if not isinstance(out, Mapping):
            raise _checks.wrong("`out`", out, "a dict of arrays by name")
        for name in out:
            if name not in gradients:
                raise ArgumentError(f"`out` has a buffer for {name!r}, which `gradients` lacks")
        outs = export_all("the `out` buffer", names, [out.get(n) for n in names], signed=True)
    signed = out is not None or use is _native.Use.add
    arrays = export_all("the gradient", names, list(gradients.values()), signed)
    return _native.Gradients(names, arrays, outs, use, layout)
