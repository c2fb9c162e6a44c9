"""Checks of a collective's arguments, made before any rank enters the engine."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradcoord import ArgumentError
from gradcoord.torch.losses._checks import INTEGER, check_tensor

_ROLE_BYTES = 100  # It is part of a round's tag.


def check_role(role: object) -> str:
    if not (isinstance(role, str) and role.isprintable() and 0 < len(role.encode()) <= _ROLE_BYTES):
        raise ArgumentError(
            f"`role` is {role!r}; it must be a label of 1 to {_ROLE_BYTES} bytes, such as 'experts'"
        )
    return role


def check_rows(name: str, tensor: Tensor) -> None:
    if check_tensor(name, tensor).is_meta:
        raise ArgumentError(f"`{name}` is on the meta device; it must have data")
    if tensor.dim() == 0:
        raise ArgumentError(f"`{name}` is a scalar; it must have a dimension to split")


def check_dim(dim: object, shard: Tensor) -> int:
    if not isinstance(dim, int) or not -shard.dim() <= dim < shard.dim():
        raise ArgumentError(f"`dim` is {dim!r}, but `shard` has shape {list(shard.shape)}")
    return dim % shard.dim()


def check_counts(counts: Sequence[int] | Tensor, members: int, rows: int) -> Tensor:
    """Returns the counts as int64, on the CPU, where the engine needs them."""
    try:
        table = torch.as_tensor(counts, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(f"`counts` is {counts!r}; it must hold whole numbers") from error
    if table.dim() == 0 or len(table) != members:
        raise ArgumentError(
            f"`counts` has shape {list(table.shape)}, but the process group has {members} ranks"
        )
    table = check_tensor("counts", table, INTEGER).long()
    listed = table.reshape(-1).tolist()  # Each of torch's operations would cost more.
    if wrong := [count for count in listed if not 0 <= count <= rows]:
        raise ArgumentError(f"`counts` holds {wrong[0]}, but `rows` has {rows} rows")
    if sum(listed) != rows:
        raise ArgumentError(f"`counts` totals {sum(listed)}, but `rows` has {rows} rows")
    return table
