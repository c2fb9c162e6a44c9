"""Checks of the losses' arguments. A failure is the caller's alone: no round is involved."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gradcoord import ArgumentError
from gradcoord.torch._internals.tensors import is_dtensor


class Kind(NamedTuple):
    """The types that a tensor may have."""

    words: str
    admits: Callable[[torch.dtype], bool]


ANY = Kind("any", lambda _: True)
REAL = Kind("real", lambda dtype: not dtype.is_complex)
FLOAT = Kind("floating point", lambda dtype: dtype.is_floating_point)
# Floats could as well be weights, or an additive mask in which 0 means visible.
MASK = Kind("boolean or integer", lambda dtype: not (dtype.is_floating_point or dtype.is_complex))
INTEGER = Kind("integer", lambda dtype: MASK.admits(dtype) and dtype != torch.bool)


def check_tensor(
    name: str,
    value: object,
    kind: Kind = ANY,
    device: torch.device | None = None,
    shape: tuple[int, ...] | None = None,
) -> Tensor:
    """Returns `value` if it is a dense tensor of this rank's own, and is all that is asked."""
    if not isinstance(value, Tensor):
        raise ArgumentError(f"`{name}` is a {type(value).__name__}; it must be a tensor")
    if is_dtensor(value):
        raise ArgumentError(
            f"`{name}` is a DTensor; pass `{name}.to_local()` if it is split by rows or "
            f"replicated, and `{name}.full_tensor()` otherwise"
        )
    if value.layout != torch.strided or value.is_nested:
        raise ArgumentError(f"`{name}` is sparse or nested; it must be a dense tensor")
    if device is not None and value.device != device:
        raise ArgumentError(f"`{name}` is on {value.device}; expected {device}")
    if not kind.admits(value.dtype):
        raise ArgumentError(f"`{name}` is {value.dtype}; it must be {kind.words}")
    if shape is not None and value.shape != shape:
        raise ArgumentError(f"`{name}` has shape {list(value.shape)}; expected {list(shape)}")
    return value


def check_hidden(hidden: Tensor) -> Tensor:
    if check_tensor("hidden", hidden, FLOAT).ndim < 2:
        raise ArgumentError(
            f"`hidden` has shape {list(hidden.shape)}; expected [tokens, width] or "
            "[rows, tokens, width]"
        )
    return hidden


def refuse_any(name: str, tensor: Tensor, wrong: Tensor, rule: str) -> None:
    """Raises for the first element that is `wrong`. This waits for the device."""
    if wrong.any():
        index = wrong.nonzero()[0].tolist()
        place = f"{name}{index}" if index else name
        raise ArgumentError(f"`{place}` is {tensor[tuple(index)].item()}; it must be {rule}")


def working_dtype(*tensors: Tensor | None) -> torch.dtype:
    wide = any(isinstance(tensor, Tensor) and tensor.dtype == torch.float64 for tensor in tensors)
    return torch.float64 if wide else torch.float32
