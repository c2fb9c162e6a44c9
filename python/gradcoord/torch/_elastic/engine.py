"""torch's default process group, for the length of one epoch."""

import contextlib
import datetime
import gc
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.constants import default_pg_timeout

from gradcoord import Error, Job, MembershipChanged, StallError, Unavailable, _native
from gradcoord.torch._clip import layouts, meshes, surveys
from gradcoord.torch._elastic.store import EpochStore
from gradcoord.torch._elastic.stuck import exit_if_stuck
from gradcoord.torch._internals import groups, tensors
from gradcoord.torch._ranks import breaking
from gradcoord.torch._ranks.network import is_gloo_configured, reachable

# For ranks that are all present to open their sockets. It also ends a thread that was abandoned.
_CONNECT_TIMEOUT = datetime.timedelta(seconds=60)
_POLL_S = 0.02
_RELEASE_S = 1.0
_Call = Callable[..., object]


class EpochEngine:
    """Whatever waits in it, or for it to form, is brought out when the epoch fails."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._store = EpochStore(job)
        self._store.set_timeout(default_pg_timeout)
        self._gloo_address: str | None = None  # Unless the user has chosen an interface.
        self._groups: list[dist.ProcessGroup] = []
        self._stopped = threading.Event()
        self._watchdog = threading.Thread(
            target=exit_if_stuck,
            args=(threading.get_ident(), self._stopped),
            name="gradcoord-watchdog",
            daemon=True,
        )

    @contextlib.contextmanager
    def running(self, backend: str | None, device_id: torch.device | int | None) -> Iterator[None]:
        # torchrun sets this to 1, with which NCCL's watchdog ends a survivor's process.
        os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"
        # Otherwise a communicator that forms in its first collective cannot be aborted.
        os.environ.setdefault("TORCH_NCCL_USE_COMM_NONBLOCKING", "1")
        device_id = _choose_card(backend, device_id)
        excepthook = sys.excepthook  # Each init_process_group wraps it.
        binds_gloo = not is_gloo_configured()
        with (
            self._job.watch(self._on_failure),
            reachable(self._job, binds_gloo=binds_gloo) as address,
            groups.forming_through(self._form_gloo, self._form),
        ):
            self._gloo_address = address if binds_gloo else None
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
        self._stopped.set()
        if self._watchdog.ident is not None:
            self._watchdog.join()
        self._groups = breaking.process_groups()
        if abort:
            breaking.break_engine()
        self._store.close()
        if dist.is_initialized():
            dist.destroy_process_group()
        breaking.forget_aborted()
        groups.restart_names()
        layouts._by_ranks.clear()
        meshes._connected_ranks.cache_clear()
        surveys._kept.clear()
        tensors.forget_meshes()

    def release(self) -> None:
        """After the epoch's model is dropped: frees its memory, sockets and threads."""
        tensors.forget_meshes(even_held=True)  # Taking the state has used them again.
        gc.collect()
        # Last, and from Python: a group's destructor joins threads that may want the GIL. One of
        # them may be stuck in a collective that nobody waited for.
        thread = threading.Thread(target=self._groups.clear, name="gradcoord-release", daemon=True)
        thread.start()
        thread.join(_RELEASE_S)

    def _on_failure(self, error: Error) -> None:
        if isinstance(error, MembershipChanged | StallError | Unavailable):
            breaking.break_engine()
            if self._watchdog.ident is None:
                self._watchdog.start()

    def _form_gloo(self, build: _Call, gloo: Any, *place: Any, **options: Any) -> None:  # noqa: ANN401
        if (timeout := options.get("timeout")) is None:  # Not made by torch.distributed.
            build(gloo, *place, **options)
            return
        store, rank, size = place
        _wait_for_all(store, rank, size, timeout)
        brief = min(timeout, _CONNECT_TIMEOUT)
        if self._gloo_address is None:
            self._form(build, gloo, *place, **options | {"timeout": brief})
        else:  # Of an interface Gloo takes the first address, which peers may not reach.
            self._form(build, gloo, *place, groups.gloo_options(self._gloo_address, brief))
        gloo.set_timeout(timeout)

    def _form(self, call: _Call, *arguments: object, **keywords: object) -> object:
        """Nothing interrupts the wait for a dead peer to connect, so another thread does that."""
        card = torch.cuda.current_device() if groups.uses_cuda() else None
        outcome: list[object] = []

        def run() -> None:
            try:
                if card is not None:
                    torch.cuda.set_device(card)  # Each thread has its own.
                outcome.append(call(*arguments, **keywords))
            except Exception as error:
                outcome.append(error)

        thread = threading.Thread(target=run, name="gradcoord-forming", daemon=True)
        thread.start()
        while thread.is_alive():
            thread.join(_POLL_S)
            if self._store.closed or self._job._notices.alarm is not None:
                raise dist.DistError("the job failed while a process group was being built")
        if isinstance(outcome[0], Exception):
            raise outcome.pop()  # type: ignore[misc]
        return outcome.pop()


def _choose_card(
    backend: str | None, device_id: torch.device | int | None
) -> torch.device | int | None:
    """Makes this worker's card the current one, and returns the group's `device_id`.

    torch would pick a card by the rank, which changes with each epoch.
    """
    if not torch.cuda.is_available():
        return device_id
    if device_id is not None:
        if isinstance(device_id, int) or device_id.type == "cuda":
            torch.cuda.set_device(device_id)
        return device_id
    if backend is not None and "nccl" not in backend.lower():
        return None
    # Any query of CUDA leaves the current card at 0.
    if not groups.uses_cuda() or torch.cuda.current_device() == 0:
        torch.cuda.set_device((_native.local_rank() or 0) % torch.cuda.device_count())
    card = torch.device("cuda", torch.cuda.current_device())
    return card if groups.binds_card_by_rank() else None


def _wait_for_all(store: groups.Store, rank: int, size: int, timeout: datetime.timedelta) -> None:
    if rank == 0:
        store.wait([f"present/{peer}" for peer in range(1, size)], timeout)
    store.set(f"present/{rank}", "")
    store.wait(["present/0"], timeout)
