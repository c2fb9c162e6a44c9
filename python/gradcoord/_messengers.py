"""The ways that torch's ranks can talk before they have a coordinator."""

import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from gradcoord._errors import Unavailable

_MESSAGE_BYTES = 16384  # Holds the longest token, escaped, and an address.


class _Deadline:
    """Waits that end in time and answer Ctrl-C, as torch's own do not."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._end = time.monotonic() + timeout_s

    def wait(self, done: Callable[[], bool]) -> None:
        pause = 0.001
        while not done():
            if time.monotonic() >= self._end:
                raise Unavailable(
                    f"could not share a coordinator within {self._timeout_s:g} s. With no address, "
                    "every rank must connect, at the same point among its collectives"
                )
            time.sleep(pause)
            pause = min(pause * 2, 0.05)


class OverGroup:
    """All the ranks of a process group."""

    def __init__(self, group: dist.ProcessGroup, timeout_s: float) -> None:
        self._group = group
        self._deadline = _Deadline(timeout_s)
        # Such as "cpu:gloo,cuda:nccl".
        kinds = [entry.partition(":")[0] for entry in dist.get_backend_config(group).split(",")]
        self._device = torch.device("cpu" if "cpu" in kinds else kinds[0])
        if self._device.type != "cpu" and group.bound_device_id is not None:
            self._device = group.bound_device_id

    def all_equal(self, value: int) -> bool:
        extremes = torch.tensor([value, -value], dtype=torch.int64, device=self._device)
        self._wait(dist.all_reduce(extremes, dist.ReduceOp.MAX, self._group, async_op=True))
        return extremes.tolist() == [value, -value]

    def broadcast(self, data: bytes) -> bytes:
        padded = bytearray(data.ljust(_MESSAGE_BYTES))
        buffer = torch.frombuffer(padded, dtype=torch.uint8).to(self._device)
        source = dist.get_global_rank(self._group, 0)
        self._wait(dist.broadcast(buffer, source, self._group, async_op=True))
        return bytes(buffer.tolist())

    def _wait(self, work: dist.Work | None) -> None:
        assert work is not None
        self._deadline.wait(work.is_completed)
        try:
            work.wait()
        except RuntimeError as error:
            raise Unavailable(f"could not share a coordinator: {error}") from error


class OverStore:
    """Ranks that have no process group of their own, through the default group's store."""

    def __init__(self, name: str, rank: int, world_size: int, timeout_s: float) -> None:
        self._store = dist.distributed_c10d._get_default_store()
        self._rank = rank
        self._world_size = world_size
        self._deadline = _Deadline(timeout_s)
        # Counted in the store, which can outlive these processes and still hold their keys.
        meetings = self._store.add(f"gradcoord/{name}/meetings/{rank}", 1)
        self._prefix = f"gradcoord/{name}/{meetings}"

    def all_equal(self, value: int) -> bool:
        self._store.set(f"{self._prefix}/{self._rank}", str(value))
        if self._rank != 0:
            return False
        return all(int(self._get(str(rank))) == value for rank in range(self._world_size))

    def broadcast(self, data: bytes) -> bytes:
        if self._rank == 0:
            self._store.set(f"{self._prefix}/offer", data.decode())
        return self._get("offer")

    def _get(self, name: str) -> bytes:
        key = f"{self._prefix}/{name}"
        self._deadline.wait(lambda: self._store.check([key]))
        return self._store.get(key)
