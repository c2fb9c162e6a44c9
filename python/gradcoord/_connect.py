"""Finding a rank's place and its coordinator, and joining."""

import functools
import os
import secrets
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from gradcoord import _checks, _native
from gradcoord._errors import ArgumentError, AuthError, JoinError
from gradcoord._host import Host
from gradcoord._job import Job
from gradcoord._mailbox import Mailbox
from gradcoord._meeting import meet
from gradcoord._notices import Notices

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

TIMEOUT_S = 60.0


def connect(
    address: str | None = None,
    *,
    job: str | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    token: str | None = None,
    timeout: float = TIMEOUT_S,
    process_group: "ProcessGroup | None" = None,
) -> Job:
    """Joins a job, and returns when every rank has. Unavailable after `timeout` seconds.

    `address`, `job` and `token` default to GRADCOORD_ADDRESS, GRADCOORD_JOB and GRADCOORD_TOKEN.
    `rank` and `world_size` default to those of `process_group`, or of torch's default group if it
    is initialised, or else of the launcher.

    With no address, a lone process hosts the coordinator itself. So does rank 0 of the process
    group, and every rank of that group must then call this.
    """
    group = process_group if process_group is not None else default_process_group()
    try:
        address = _checks.text("the address", address or variable("ADDRESS")).strip()
        name = _checks.text("the job name", default_name() if job is None else job)
        timeout_ms = _checks.milliseconds("timeout", timeout)
        rank, world_size = _place(rank, world_size, group)
    except ArgumentError as error:
        raise JoinError(f"cannot join: {error}") from None
    mailbox = functools.partial(_over_group, group, rank, world_size, timeout_ms / 1000)
    return join(address, name, rank, world_size, token, timeout_ms, mailbox)


def join(
    address: str,
    name: str,
    rank: int,
    world_size: int,
    token: str | None,
    timeout_ms: int,
    mailbox: Callable[[], Mailbox],
) -> Job:
    """`mailbox` is used only to share a coordinator, if there is no address."""
    token = variable("TOKEN") if token is None else token
    if not isinstance(token, str):
        raise AuthError(f"cannot join: the token is a {type(token).__name__}; it must be a string")
    token = token.removeprefix("\ufeff").strip()
    _native.check_join(name, rank, world_size, token.encode(errors="surrogatepass"), timeout_ms)

    host = None
    hosted = not address
    if hosted:
        token = token or secrets.token_urlsafe(32)
        if world_size == 1:
            host = Host("127.0.0.1", token)
            address = f"127.0.0.1:{host.port}"
        else:
            host, address, token = meet(mailbox(), token)
    try:
        notices = Notices(rank)
        native = _native.connect(
            address, name, rank, world_size, token, timeout_ms, hosted, notices.native
        )
    except BaseException:
        if host is not None:
            host.retire()
        raise
    return Job(native, notices, host, address=address, name=name, rank=rank, world_size=world_size)


def variable(name: str) -> str:
    return os.environ.get(f"GRADCOORD_{name}", "").strip()


def default_name() -> str:
    return variable("JOB") or "default"


def default_process_group() -> "ProcessGroup | None":
    """torch's default group if it is initialised. It never imports torch."""
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_available() or not dist.is_initialized():
        return None
    group: ProcessGroup = dist.group.WORLD
    return group


def _place(
    rank: int | None, world_size: int | None, group: "ProcessGroup | None"
) -> tuple[int, int]:
    if group is not None and not hasattr(group, "rank"):
        raise _checks.wrong("process_group", group, "a process group that includes this rank")
    if rank is None and world_size == 1:
        return 0, 1
    if rank is None or world_size is None:
        found = (group.rank(), group.size()) if group is not None else _native.launcher_place()
        if rank is None and world_size is not None and world_size != found[1]:
            raise ArgumentError(
                f"world_size is {world_size!r}, and no rank is given. Give both, or start the "
                "ranks with a launcher such as torchrun or `gradcoord run`"
            )
        rank = found[0] if rank is None else rank
        world_size = found[1]
    return _checks.whole("rank", rank, 32), _checks.whole("world_size", world_size, 32)


def _over_group(
    group: "ProcessGroup | None", rank: int, world_size: int, timeout_s: float
) -> Mailbox:
    if group is None or (rank, world_size) != (group.rank(), group.size()):
        found = "none is initialised"
        if group is not None:
            found = f"in it this process is rank {group.rank()} of {group.size()}"
        raise JoinError(
            f"cannot join as rank {rank} of {world_size}: there is no address. Rank 0 can host "
            f"the coordinator and share it over a torch process group, but {found}. Call "
            "init_process_group first, start the ranks with `gradcoord run`, or set "
            "GRADCOORD_ADDRESS to that of a `gradcoord serve`"
        )
    return Mailbox(group.get_group_store(), "connect", rank, world_size, timeout_s)
