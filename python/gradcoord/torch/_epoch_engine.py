"""torch's default process group, for the length of one epoch."""

import contextlib
import datetime
import functools
import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store
from torch.distributed.constants import default_pg_timeout

from gradcoord import Error, Job, MembershipChanged, StallError, Unavailable
from gradcoord.torch import _abort, _clip_layouts, _clip_meshes
from gradcoord.torch._store import EpochStore

# For ranks that are all present to open their sockets. It also ends a thread that was abandoned.
_CONNECT_TIMEOUT = datetime.timedelta(seconds=60)
_POLL_S = 0.02
# Otherwise NCCL's watchdog ends the process, and a communicator cannot be aborted as it forms.
_NCCL_SETTINGS = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_USE_COMM_NONBLOCKING": "1"}


class EpochEngine:
    """Whatever waits in it, or for it to form, is brought out when the epoch fails."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._store = EpochStore(job)
        self._store.set_timeout(default_pg_timeout)
        self._failed = threading.Event()
        self._groups: list[dist.ProcessGroup] = []

    @contextlib.contextmanager
    def running(self, backend: str | None, device_id: torch.device | int | None) -> Iterator[None]:
        for name, value in _NCCL_SETTINGS.items():
            os.environ.setdefault(name, value)
        excepthook = sys.excepthook  # Each init_process_group wraps it.
        with self._job.watch(self._on_failure), self._interruptible_gloo():
            try:
                dist.init_process_group(
                    backend,
                    store=self._store,
                    rank=self._job.rank,
                    world_size=self._job.world_size,
                    device_id=device_id,
                )
            finally:
                sys.excepthook = excepthook
            yield

    def stop(self, *, abort: bool) -> None:
        """Destroys every process group. With `abort`, it waits for no collective."""
        self._groups = _abort._process_groups()
        if abort:
            _abort._break_engine()
        self._failed.set()
        self._store.close()
        if dist.is_initialized():
            dist.destroy_process_group()
        # A group that failed to form has taken a name, and ranks must count from the same.
        dist.distributed_c10d._world.group_count = 0
        _forget_meshes()

    def release(self) -> None:
        """After the epoch's model is dropped: frees its memory, sockets and threads."""
        gc.collect()
        # Last, and from Python: a group's destructor joins threads that may want the GIL.
        self._groups.clear()

    def _on_failure(self, error: Error) -> None:
        if isinstance(error, MembershipChanged | StallError | Unavailable):
            self._failed.set()
            _abort._break_engine()

    @contextlib.contextmanager
    def _interruptible_gloo(self) -> Iterator[None]:
        plugins: dict[str, Any] = dist.Backend._plugins
        getattr(dist.Backend, "_ensure_backend_registered", str)("gloo")
        stock = plugins.get("GLOO")
        if stock is None:  # An older torch, where only the group's timeout ends such a wait.
            yield
            return
        create = functools.partial(self._create_gloo, stock.creator_fn)
        plugins["GLOO"] = stock._replace(creator_fn=create)
        try:
            yield
        finally:
            plugins["GLOO"] = stock

    def _create_gloo(self, create: Callable[..., Any], options: Any, *rest: object) -> object:  # noqa: ANN401
        """Nothing interrupts Gloo's wait for a dead peer to dial, so another thread does that."""
        _wait_for_all(options.store, options.group_rank, options.group_size, options.timeout)
        timeout, options.timeout = options.timeout, min(options.timeout, _CONNECT_TIMEOUT)
        outcome: list[Any] = []

        def run() -> None:
            try:
                outcome.append(create(options, *rest))
            except Exception as error:
                outcome.append(error)

        thread = threading.Thread(target=run, name="gradcoord-gloo", daemon=True)
        thread.start()
        while thread.is_alive():
            thread.join(_POLL_S)
            if self._failed.is_set() or self._job._alarm is not None:
                raise dist.DistError("the job failed while a process group was being built")
        if isinstance(outcome[0], Exception):
            raise outcome.pop()
        outcome[0].set_timeout(timeout)
        return outcome.pop()


def _wait_for_all(store: Store, rank: int, size: int, timeout: datetime.timedelta) -> None:
    if rank == 0:
        store.wait([f"present/{peer}" for peer in range(1, size)], timeout)
    store.set(f"present/{rank}", "")
    store.wait(["present/0"], timeout)


def _forget_meshes() -> None:
    """DTensor's caches take a new mesh for an equal old one, with its groups and its rank."""
    _clip_layouts._by_ranks.clear()
    _clip_meshes._connected_ranks.cache_clear()
    if "torch.distributed.tensor" not in sys.modules:
        return
    from torch.distributed.tensor import DTensor, _collective_utils, _redistribute, debug

    tools: Any = debug
    tools._clear_sharding_prop_cache()
    _redistribute.clear_redistribute_planner_cache()
    _redistribute._gen_transform_infos.cache_clear()
    _collective_utils.MeshTopoInfo.build_from_mesh.cache_clear()
    DTensor._op_dispatcher.sharding_propagator._propagate_tensor_meta_cached.cache_clear()
