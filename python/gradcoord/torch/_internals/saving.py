"""What torch's checkpoints are made of."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch

from gradcoord.torch._internals.names import require

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


@functools.cache
def _check() -> None:
    require(torch, "_weights_only_unpickler")
    require(torch._weights_only_unpickler, "_get_allowed_globals _get_user_allowed_globals")


def safe_globals() -> dict[str, Any]:
    """What `torch.load(weights_only=True)` admits, with the caller's `add_safe_globals`."""
    _check()
    private: Any = torch._weights_only_unpickler
    return {**private._get_allowed_globals(), **private._get_user_allowed_globals()}


def storage_of(data: bytes, dtype: torch.dtype) -> object:
    """What torch's functions that rebuild a pickled tensor take."""
    elements = torch.empty(len(data), dtype=torch.uint8, device="cpu")
    if data:
        elements.copy_(torch.frombuffer(bytearray(data), dtype=torch.uint8))
    require(elements, "_typed_storage")
    private: Any = elements.view(dtype)
    return private._typed_storage()


def local_offsets(tensor: DTensor) -> tuple[int, ...]:
    """Where this rank's elements begin in the whole."""
    require(tensor, "__create_chunk_list__")
    private: Any = tensor
    (chunk,) = private.__create_chunk_list__()
    return tuple(chunk.offsets)


def storage_info(file: str, offset: int, length: int) -> object:
    """The place of a chunk, as the metadata of torch.distributed.checkpoint gives it."""
    from torch.distributed.checkpoint import filesystem

    require(filesystem, "_StorageInfo")
    return filesystem._StorageInfo(file, offset, length)
