"""Checks of the losses' arguments. A failure is the caller's alone: no round is involved."""

import sys

import torch
from torch import Tensor

from gradcoord import ArgumentError


def is_dtensor(value: object) -> bool:
    # That module takes a second to import, and there is no DTensor until someone has done so.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def check_tensor(name: str, value: object, device: torch.device | None = None) -> Tensor:
    """Returns `value` if it is a dense tensor of this rank's own, on `device`."""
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
    return value


def check_floats(name: str, value: object, device: torch.device | None = None) -> Tensor:
    tensor = check_tensor(name, value, device)
    if not tensor.is_floating_point():
        raise ArgumentError(f"`{name}` is {tensor.dtype}; it must be floating point")
    return tensor


def check_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    if tensor.shape != shape:
        raise ArgumentError(f"`{name}` has shape {list(tensor.shape)}; expected {list(shape)}")
    return tensor


def check_mask(name: str, value: object, device: torch.device) -> Tensor:
    """Returns a mask as booleans. Tokenizers give theirs as integers."""
    mask = check_tensor(name, value, device)
    if mask.dtype == torch.bool:
        return mask
    if not is_integer(mask):
        # It could as well be weights, or an additive mask in which 0 means visible.
        raise ArgumentError(f"`{name}` is {mask.dtype}; it must be boolean or integer")
    return mask != 0


def refuse_any(name: str, tensor: Tensor, wrong: Tensor, rule: str) -> None:
    """Raises for the first element that is `wrong`. This waits for the device."""
    if wrong.any():
        index = wrong.nonzero()[0].tolist()
        place = f"{name}{index}" if index else name
        raise ArgumentError(f"`{place}` is {tensor[tuple(index)].item()}; it must be {rule}")


def working_dtype(*tensors: Tensor | None) -> torch.dtype:
    wide = any(tensor is not None and tensor.dtype == torch.float64 for tensor in tensors)
    return torch.float64 if wide else torch.float32
