"""Users' arrays as the extension takes them, with no copy."""

import functools
import operator
import sys
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from gradcoord import _checks, _native
from gradcoord._errors import ArgumentError, describe
from gradcoord._values import StepResult


class Array(Protocol):
    """Anything that speaks DLPack, such as a NumPy array or a torch tensor.

    One that is to be written must also take `max_version`, with which it says that it can be.
    """

    def __dlpack__(self) -> Any: ...  # noqa: ANN401


Named = Mapping[str, Array | None]


def is_torch_type(kind: type) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(kind, torch.Tensor)


def has_memory(kind: type[Any]) -> bool:
    """Of a type of torch's. A wrapper would export a null or stray pointer."""
    return kind.__torch_dispatch__ is sys.modules["torch"].Tensor.__torch_dispatch__


def torch_tensors(arrays: list[Any]) -> list[Any]:
    kinds = set(map(type, arrays))
    torchs = set(filter(is_torch_type, kinds))
    return arrays if torchs == kinds else [each for each in arrays if type(each) in torchs]


def missing_memory(tensor: Any) -> str | None:  # noqa: ANN401
    """What is wrong, if a torch tensor reaches beyond its storage. DLPack does not show that."""
    is_strided = tensor.layout is sys.modules["torch"].strided and not tensor.is_nested
    # The storage of a lazy device's tensor is a placeholder.
    is_real = has_memory(type(tensor)) and tensor.device.type in ("cpu", "cuda", "xpu", "mps")
    if not (is_strided and is_real) or tensor.numel() == 0:
        return None
    try:
        held = len(tensor.untyped_storage())
    except NotImplementedError:  # Within one of torch.func's transforms.
        return None
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    needed = (tensor.storage_offset() + last + 1) * tensor.element_size()
    if needed <= held:
        return None
    return (
        f"its storage was freed or shrunk, and has {held} of the {needed} bytes that it needs. "
        "Give it while the engine that owns it has it in memory"
    )


def all_fit(tensors: list[Any], *, gaps: bool = True) -> bool:
    """Whether torch's tensors surely miss no memory. If not, ask `missing_memory` of each.

    It is several times as fast, as it only maps C methods. Without `gaps` it is faster still, and
    says nothing of a tensor that has them.
    """
    if not tensors:
        return True
    kind = sys.modules["torch"].Tensor
    try:
        if gaps and not all(map(kind.is_contiguous, tensors)):
            return False
        ends = map(operator.attrgetter("nbytes"), tensors)
        if any(offsets := list(map(kind.storage_offset, tensors))):
            starts = map(operator.mul, offsets, map(kind.element_size, tensors))
            ends = map(operator.add, starts, ends)
        return all(map(operator.le, ends, map(len, map(kind.untyped_storage, tensors))))
    except Exception:  # Such as a sparse one.
        return False


def tell_autograd(arrays: list[Any]) -> None:
    """That these were written, in case it has saved one for backward."""
    if tensors := torch_tensors(arrays):
        sys.modules["torch"].autograd.graph.increment_version(tensors)


def note_step(result: StepResult, gradients: Named | list[Any], out: Named | None = None) -> None:
    """After a step that was let write: tells autograd of the arrays that it did write."""
    if not result.finite:
        return
    if isinstance(gradients, Mapping):
        outs = {n: o for n, o in (out or {}).items() if o is not None and gradients[n] is not None}
        tell_autograd(list(outs.values()))
        gradients = [array for name, array in gradients.items() if name not in outs]
    if result.factor != 1 or result.clipped:
        tell_autograd(gradients)


def torch_stream(device: int) -> int:
    """For the extension: torch's current stream on that GPU."""
    torch = sys.modules.get("torch")
    return 0 if torch is None else int(torch.cuda.current_stream(device).cuda_stream)


def torch_exchange() -> tuple[object, type, type] | None:
    """For the extension: DLPack's C functions for torch's tensors, and the types that are plain."""
    torch = sys.modules.get("torch")
    if torch is None or not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        return None
    return torch.Tensor.__dlpack_c_exchange_api__, torch.Tensor, torch.nn.Parameter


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
    if not has_memory(kind):
        return _refuse_wrapper
    # Several times as fast as __dlpack__, and it takes a tensor that requires a gradient.
    to_dlpack: Callable[[Any], object] = torch.utils.dlpack.to_dlpack
    return to_dlpack


def export(label: str, array: Any, signed: bool = True) -> object:  # noqa: ANN401
    """Unless `signed` a negated view will do, as it does for measuring and scaling in place."""
    try:
        if is_torch_type(type(array)):
            if signed and array.is_neg():
                raise ArgumentError("it is a lazily negated view. Give its resolve_neg()")
            # The extension refuses one with gaps before it reads.
            if not all_fit([array], gaps=False) and (problem := missing_memory(array)):
                raise ArgumentError(problem)
        return _exporter(type(array))(array)  # type: ignore[arg-type]
    except Exception as error:
        reason = describe(error).partition("\n")[0]
        raise ArgumentError(f"{label} cannot be shared: {reason}") from error


def export_all(what: str, names: list[str], arrays: list[Any], signed: bool) -> list[object]:
    tensors = torch_tensors(arrays)
    try:
        if all_fit(tensors, gaps=False) and not (signed and any(each.is_neg() for each in tensors)):
            exporters = {_exporter(kind) for kind in set(map(type, arrays))}
            if len(exporters) == 1:
                return list(map(exporters.pop(), arrays))
            return [_exporter(type(array))(array) for array in arrays]  # type: ignore[arg-type]
    except Exception:
        pass  # The slower way names the array.
    return [export(f'{what} of "{n}"', a, signed) for n, a in zip(names, arrays, strict=True)]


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
    arrays = list(gradients.values())
    if out is None and use is not _native.Use.add:
        return bind_in_place(names, arrays, use, layout)
    exported = export_all("the gradient", names, arrays, signed=True)
    return _native.Gradients(names, exported, outs, use, layout)


def bind_in_place(
    names: list[str], arrays: list[Any], use: _native.Use, layout: _native.Layout | None
) -> _native.Gradients:
    """For reading them, or scaling them in place."""
    bound = _native.torch_gradients(names, arrays, use is _native.Use.write)
    if bound is None:
        exported = export_all("the gradient", names, arrays, signed=False)
        bound = _native.Gradients(names, exported, None, use, layout)
    return bound
