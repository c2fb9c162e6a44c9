"""Process groups that stand in for DDP's.

DDP sums a bucket when it is ready, which on a rank with another graph is at another point of
backward. On one process group, its sum on one rank would meet a scope's collective on another.
"""

import weakref

import torch.distributed as dist

from gradcoord.torch._internals.wrappers import is_used_by_ddp

_twins: "weakref.WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup]" = (
    weakref.WeakKeyDictionary()
)


def needs_twin(process_group: dist.ProcessGroup | None) -> bool:
    if process_group is None or process_group.size() == 1 or process_group in _twins:
        return False
    return is_used_by_ddp(process_group)


def make_twin(ranks: list[int], own: dist.ProcessGroup) -> None:
    """Every rank of torch's world calls it. `own` is the group of `ranks`, if this is one."""
    twin = dist.new_group(ranks, backend=dist.get_backend(own))
    if isinstance(twin, dist.ProcessGroup):
        _twins[own] = twin


def twin_or_same(process_group: dist.ProcessGroup | None) -> dist.ProcessGroup | None:
    return None if process_group is None else _twins.get(process_group, process_group)
