"""`connect`: its arguments as the extension takes them, and the place that torch gives a rank."""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from gradcoord import _checks, _native
from gradcoord._checks import Path
from gradcoord._connect.mailbox import Mailbox
from gradcoord._connect.naming import default_options, name_after_group
from gradcoord._errors import ArgumentError, AuthError, JoinError
from gradcoord._job import Job
from gradcoord._notices import Notices

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def connect(
    address: str | Iterable[str] | None = None,
    *,
    job: str | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    min_workers: int | None = None,
    max_workers: int | None = None,
    multiple_of: int = 1,
    resumable: bool = True,
    token: str | None = None,
    timeout: float | None = None,
    patient: bool | None = None,
    process_group: "ProcessGroup | None" = None,
    tls_ca: Path | None = None,
    tls_cert: Path | None = None,
    tls_key: Path | None = None,
    tls_server_name: str | None = None,
    allow_plaintext_token: bool | None = None,
) -> Job:
    """Joins a job, and returns when its epoch has formed. Unavailable after `timeout` seconds.

    `address` is one coordinator's, or several in a list or with commas. It, `job`, `token` and the
    TLS arguments default to GRADCOORD_ADDRESS, GRADCOORD_JOB and so on. `rank` and `world_size`
    default to those of `process_group`, or of torch's default group if it is initialised, or else
    of the launcher. With `min_workers` and `max_workers` instead, the job is elastic, and each
    epoch gives the ranks. Its size is a multiple of `multiple_of`, and other workers are spares.
    A process that is not `resumable`, having no checkpoints, gets JobFinished at once if it comes
    after the job's end.

    A job with no name gets one from the process group or the launcher, or else from the user, the
    folder and the command, so that unrelated runs do not meet.

    `timeout` is 60 by default. A `patient` process waits for an epoch for as long as a coordinator
    answers, and so does by default one of an elastic job that is given no `timeout`.

    Without TLS the token goes only to a loopback address, unless `allow_plaintext_token` is True.

    With no address, a lone process hosts the coordinator itself. So does rank 0 of the process
    group, and every rank of that group must then call this.

    A hosted coordinator has the default timers, and dies with rank 0. The others then get
    MembershipChanged, and must connect again instead of rejoining. After rank 0 has closed the job
    it serves the others until they leave, but at exit for only 5 s. It ignores the TLS variables
    and the token file of the environment, and refuses the TLS arguments.

    To see a hosted job with `gradcoord status`, give rank 0 and the command the same
    GRADCOORD_TOKEN, and print `job.address`. Beyond loopback, first fetch its certificate on rank
    0's host:

        openssl s_client -connect ADDRESS </dev/null | openssl x509 > hosted.crt
        export GRADCOORD_TLS_CA=hosted.crt GRADCOORD_TLS_SERVER_NAME=gradcoord

    The launchers' variables for the rank and the world size are these, and the first pair that is
    set counts:

    - `gradcoord run`: GRADCOORD_RANK and GRADCOORD_WORLD_SIZE.
    - torchrun: RANK and WORLD_SIZE.
    - Open MPI: OMPI_COMM_WORLD_RANK and OMPI_COMM_WORLD_SIZE.
    - MPICH and Intel MPI: PMI_RANK and PMI_SIZE.
    - `srun`: SLURM_PROCID, and SLURM_STEP_NUM_TASKS or else SLURM_NTASKS. A process that `sbatch`
      runs without `srun` is a job of one.
    - An Indexed Job: JOB_COMPLETION_INDEX and GRADCOORD_WORLD_SIZE.
    """
    group = process_group if process_group is not None else default_process_group()
    options = default_options()
    elastic = min_workers is not None or max_workers is not None
    try:
        if listed := _addresses(address):
            options.address = listed
        if job is not None:
            options.job = _checks.text("the job name", job)
            if not job:
                raise ArgumentError("the job name is empty")
        options.multiple_of = _checks.whole("multiple_of", multiple_of, 32)
        options.resumable = bool(resumable)
        if timeout is not None:
            options.timeout_ms = _checks.milliseconds("timeout", timeout)
        options.patient = elastic and timeout is None if patient is None else bool(patient)
        if not elastic:
            options.rank, options.world_size = _place(rank, world_size, group)
        elif (rank, world_size, process_group) == (None, None, None):
            _set_pool(options, min_workers, max_workers)
        else:
            raise ArgumentError(
                "an elastic job gives the ranks itself. Give min_workers and max_workers, or "
                "rank and world_size, or process_group"
            )
        _set_tls(options, tls_server_name, ca_file=tls_ca, cert_file=tls_cert, key_file=tls_key)
        if allow_plaintext_token is not None:
            options.allow_plaintext_token = allow_plaintext_token is True
    except ArgumentError as error:
        raise JoinError(f"cannot join: {error}") from None
    if isinstance(token, str):
        if len(token) > _native.longest_text:
            raise AuthError(f"cannot join: the token has {len(token)} characters, far too many")
        options.set_token(token.removeprefix("\ufeff").strip().encode(errors="surrogatepass"))
    elif token is not None:
        raise AuthError(f"cannot join: the token is a {type(token).__name__}; it must be a string")
    is_named = bool(options.job)
    if not elastic and group is not None and options.world_size > 1 and _spans(options, group):
        name_after_group(options, group)
    joined = join(options, functools.partial(_over_group, group, options))
    joined._is_named = is_named
    return joined


def join(options: _native.Options, mailbox: Callable[[], Mailbox]) -> Job:
    """`mailbox` is used only to share a coordinator, if there is no address."""
    notices = Notices()
    try:
        native = _native.connect(options, notices.native, lambda *each: mailbox().exchange(*each))
    except BaseException:
        notices.stop()
        raise
    return Job(native, notices, options)


def default_process_group() -> "ProcessGroup | None":
    """torch's default group if it is initialised. It never imports torch."""
    dist = sys.modules.get("torch.distributed")
    if dist is None or not dist.is_available() or not dist.is_initialized():
        return None
    group: ProcessGroup = dist.group.WORLD
    return group


def _addresses(address: str | Iterable[str] | None) -> str:
    if address is None or isinstance(address, str):
        return _checks.text("the address", address or "").strip()
    if isinstance(address, bytes) or not isinstance(address, Iterable):
        raise _checks.wrong("the address", address, "a string, or a list of strings")
    given = _checks.items("the list of addresses", address, _native.most_addresses)
    listed = [_checks.text("an address", each).strip() for each in given]
    if not listed or not all(listed):
        raise _checks.wrong("the list of addresses", listed, "one HOST:PORT or more")
    return ",".join(listed)


def _set_pool(options: _native.Options, min_workers: int | None, max_workers: int | None) -> None:
    if min_workers is None or max_workers is None:
        raise ArgumentError("an elastic job needs both min_workers and max_workers")
    options.min_workers = _checks.whole("min_workers", min_workers, 32)
    options.max_workers = _checks.whole("max_workers", max_workers, 32)
    if options.min_workers < 1:
        raise _checks.wrong("min_workers", min_workers, "at least 1")


def _set_tls(options: _native.Options, server_name: str | None, **files: Path | None) -> None:
    given = {field: _checks.file_name(file) for field, file in files.items() if file is not None}
    if server_name is not None:
        given["server_name"] = _checks.text("tls_server_name", server_name).strip()
    # The worker library cannot tell these from the environment's, which a host ignores.
    if given and not options.address:
        raise ArgumentError("TLS needs the address of a `gradcoord serve`")
    for field, value in given.items():
        if value:
            setattr(options.tls, field, _checks.text("a TLS file's name", value))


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


def _spans(options: _native.Options, group: "ProcessGroup") -> bool:
    return (options.rank, options.world_size) == (group.rank(), group.size())


def _over_group(group: "ProcessGroup | None", options: _native.Options) -> Mailbox:
    rank, world_size = options.rank, options.world_size
    if group is None or not _spans(options, group):
        found = "none is initialised"
        if group is not None:
            found = f"in it this process is rank {group.rank()} of {group.size()}"
        raise JoinError(
            f"cannot join as rank {rank} of {world_size}: there is no address. Rank 0 can host "
            f"the coordinator and share it over a torch process group, but {found}. Call "
            "init_process_group first, start the ranks with `gradcoord run`, or set "
            "GRADCOORD_ADDRESS to that of a `gradcoord serve`"
        )
    return Mailbox(group.get_group_store(), "connect", rank, world_size, options.timeout_ms / 1000)
