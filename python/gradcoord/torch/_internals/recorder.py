"""Which collectives a rank is in, by torch's flight recorders and by its own stack."""

import math
import os
import pickle
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from gradcoord.torch._internals import groups, stacks
from gradcoord.torch._internals.names import has, require

# The members of these give tensors of one size. Those of others need not.
_EVEN_CALLS = ("all_reduce", "broadcast", "_all_gather_base", "_reduce_scatter_base")


class Entry(NamedTuple):
    """A collective that this rank has entered, and that is not known to have succeeded."""

    backend: str
    group_name: str  # A later group may have the same.
    group_id: int
    number: int
    entered_ns: int  # By the wall clock.
    place: int = 0  # Among its group's collectives, from 1 on every member. 0 for a send.
    call: str = ""  # The same on every member.
    thread: int = 0  # That entered it.

    @property
    def is_silent(self) -> bool:
        """Whether it is only queued, so that an abort raises nothing."""
        return self.backend != "gloo"


def check() -> None:
    require(torch, "_C._distributed_c10d._dump_fr_trace")
    if dist.is_nccl_available():
        require(torch, "_C._distributed_c10d._dump_nccl_trace")


def is_on() -> bool:
    size = os.environ.get("TORCH_FR_BUFFER_SIZE") or os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE")
    return not size or int(size) > 0


def sees_all(process_groups: list[dist.ProcessGroup]) -> bool:
    """Whether every wait of these groups shows as an open entry."""
    names = _backend_names(process_groups)
    if "gloo" in names and torch.__version__ < "2.16":  # Its sends and receives do not.
        return False
    return is_on() and (_has_one_for_each() or names == {"nccl"})


def open_entries(process_groups: list[dist.ProcessGroup]) -> Iterator[Entry]:
    """Of these groups' back ends. An entry that failed stays open, and outlives its group."""
    c10d: Any = torch._C._distributed_c10d
    for name in _backend_names(process_groups):
        dumps = []
        if _has_one_for_each():
            dumps.append(c10d._dump_fr_trace(True, False, True, name))
        elif name == "gloo":
            dumps.append(c10d._dump_fr_trace(True, False, True))
        if "nccl" in name:  # The older NCCL back end keeps a recorder of its own.
            dumps.append(c10d._dump_nccl_trace(True, False, True))
        for entry in (each for dump in dumps for each in pickle.loads(dump).get("entries", ())):
            if not entry["retired"]:
                group = entry["process_group"][0], entry["pg_id"]
                place = 0 if entry["is_p2p"] else entry["collective_seq_id"]
                when = entry["record_id"], entry["time_created_ns"]
                yield Entry(
                    name, *group, *when, place, _call_of(entry), int(entry["thread_id"] or 0)
                )


def _call_of(entry: dict[str, Any]) -> str:
    call: str = entry["profiling_name"].partition(":")[2]
    if call not in _EVEN_CALLS:
        return call.partition(" ")[0].strip("_")
    return f"{call.strip('_')} of {sum(map(math.prod, entry['input_sizes']))} elements"


def waiting_call(thread: int) -> FrameType | None:
    """The call of torch.distributed in which the thread is, if any."""
    frame = sys._current_frames().get(thread)
    return frame if frame and stacks.in_wait([frame]) else None


def _has_one_for_each() -> bool:
    return has(dist.distributed_c10d, "_maybe_attach_flight_recorder", since="2.15")


def _backend_names(process_groups: list[dist.ProcessGroup]) -> set[str]:
    return {name for each in process_groups for name in groups.backends(each)}
