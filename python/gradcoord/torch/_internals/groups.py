"""Process groups: finding them, making them and breaking them."""

import contextlib
import datetime
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store as Store
from torch.distributed import distributed_c10d

from gradcoord.torch._internals.names import has, require

_UNUSED_TAG = 2**31 - 1
_NCCL_CLASSES = ("ProcessGroupNCCL", "ProcessGroupNCCL2", "ProcessGroupNCCLLazy")
# Which of these waits for the other ranks depends on the class and the release.
_FORMING = ("__init__", "eager_connect_single_device", "split", "perform_nocolor_split")


def check() -> None:
    require(
        distributed_c10d,
        "_abort_process_group _get_object_coll_device _world.group_count _world.pg_map "
        "ProcessGroup._device_types ProcessGroup._get_backend "
        "ProcessGroup._get_sequence_number_for_group",
    )
    require(dist, "ProcessGroupGloo._Options._devices ProcessGroupGloo._Options._timeout")
    if torch.version.cuda is not None:
        require(torch, "_C._cuda_hasPrimaryContext")


def registered() -> list[dist.ProcessGroup]:
    """This rank's, with the default group first."""
    return list(distributed_c10d._world.pg_map) if dist.is_initialized() else []


def collectives_entered(groups: list[dist.ProcessGroup]) -> int | None:
    """A number that rises with each. None if a back end does not count them."""
    try:
        return sum(group._get_sequence_number_for_group() for group in groups)  # type: ignore[attr-defined]
    except RuntimeError:
        return None


def wrap_waits(wrap: Callable[[Any], Any]) -> None:
    """For good. Python's collectives, FSDP2 on Gloo and pipelines all wait in this one method."""
    dist.Work.wait = wrap(dist.Work.wait)  # type: ignore[method-assign]


def backends(group: dist.ProcessGroup) -> dict[str, Any]:
    found = map(group._get_backend, group._device_types)
    return {backend.name(): backend for backend in found}


def device_for(group: dist.ProcessGroup | None, device: torch.device) -> torch.device:
    """Where a tensor on `device` must be to travel in the group. NCCL takes none from the CPU."""
    if device.type != "cpu":
        return device
    kind = distributed_c10d._get_object_coll_device(group)
    bound = (group or registered()[0]).bound_device_id
    return bound if bound is not None and bound.type == kind else torch.device(kind)


def uses_cuda() -> bool:
    return bool(torch.cuda.is_initialized())  # type: ignore[no-untyped-call]


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured, which cannot hold a wait for the device."""
    return uses_cuda() and torch.cuda.is_current_stream_capturing()


def streams() -> list[torch.cuda.Stream]:
    """This thread's, on each GPU that the process uses: the current GPU may not be the model's."""
    if not uses_cuda() or is_capturing():
        return []
    cards = filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))
    return [torch.cuda.current_stream(card) for card in cards]


def binds_card_by_rank() -> bool:
    """Whether a NCCL group with no `device_id` takes card `rank % cards`, not its tensors'."""
    return has(distributed_c10d, "_nccl2_device", since="2.15")


def restart_names() -> None:
    """A group that failed to form has taken a name, and ranks must count from the same."""
    distributed_c10d._world.group_count = 0


def abort_all() -> None:
    """Ends NCCL's waits, with no exception. torch then has no group, not even a default one."""
    # Aborts all communicators in one NCCL group call; one by one, they can deadlock.
    distributed_c10d._abort_process_group()


def gloo_options(address: str, timeout: datetime.timedelta) -> object:
    """For Gloo's constructor, in place of `timeout`. It then listens on this IP address."""
    gloo: Any = torch._C._distributed_c10d.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=address)], timeout
    return options


def disconnect_gloo(group: dist.ProcessGroup) -> None:
    """Makes every pending and later call on the group's Gloo back end raise."""
    # Gloo's abort() does nothing. But when a receive times out, Gloo closes every connection of
    # that group and fails all that waits on them. Each interface has connections of its own,
    # chosen by the tag, and a receive from a peer that is already gone never gets to time out.
    gloo = backends(group)["gloo"]
    gloo = gloo.wrapped_pg if hasattr(gloo, "wrapped_pg") else gloo  # By TORCH_DISTRIBUTED_DEBUG.
    interfaces = len(gloo.options._devices)
    for peer in range(group.size()):
        for tag in range(_UNUSED_TAG, _UNUSED_TAG - interfaces, -1) if peer != group.rank() else ():
            with contextlib.suppress(RuntimeError):
                receive = group.recv([torch.empty(1, device="cpu")], peer, tag)
                receive.wait(datetime.timedelta(milliseconds=1))


@contextlib.contextmanager
def forming_through(gloo: Callable[..., object], nccl: Callable[..., object]) -> Iterator[None]:
    """Within the block, a call in which a back end forms is `gloo(method, *arguments)` or `nccl`'s.

    torch registers a group only afterwards, so nothing can abort one that is forming. Gloo forms in
    its constructor, whose arguments are the store, the rank, the size and `timeout`.
    """
    c10d = vars(torch._C._distributed_c10d)
    calls = {(c10d["ProcessGroupGloo"], "__init__"): gloo}
    for owner in (c10d[name] for name in _NCCL_CLASSES if name in c10d):
        calls.update({(owner, method): nccl for method in _FORMING if hasattr(owner, method)})
    with contextlib.ExitStack() as undo:
        for (owner, name), through in calls.items():
            method = _method(through, getattr(owner, name))
            undo.enter_context(mock.patch.object(owner, name, method))
        yield


def _method(through: Callable[..., object], stock: object) -> Callable[..., object]:
    return lambda *arguments, **keywords: through(stock, *arguments, **keywords)
