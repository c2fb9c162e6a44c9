"""torchrun's rendezvous, as an elastic job whose workers are the agents."""

import contextlib
import inspect
import json
import logging
import os
import secrets
import sys
from typing import Any, NoReturn

from torch.distributed.elastic.rendezvous.api import (
    RendezvousClosedError,
    RendezvousConnectionError,
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
    RendezvousStoreInfo,
    RendezvousTimeoutError,
)
from torch.distributed.elastic.utils.distributed import get_free_port

from gradcoord import (
    ArgumentError,
    Error,
    Job,
    JobFinished,
    MembershipChanged,
    Unavailable,
    _checks,
)
from gradcoord._connect.joining import join
from gradcoord._connect.naming import default_options
from gradcoord._native import Options
from gradcoord.torch._elastic.agent_store import AgentStore, vote_on_restart
from gradcoord.torch._ranks.network import reachable

_log = logging.getLogger("gradcoord")
_DEFAULT_TIMEOUT_S = 900  # torchrun's.


class Rendezvous(RendezvousHandler):
    """A round of the rendezvous is an epoch of the job `NAME.nodes`."""

    def __init__(self, parameters: RendezvousParameters) -> None:
        self._parameters = parameters
        self._timeout_s = parameters.get_as_int("timeout") or _DEFAULT_TIMEOUT_S
        self._options = _options_of(parameters, self._timeout_s)
        self._name = self._options.job_name()
        self._options.job = f"{self._name}.nodes"
        for option in sorted(parameters.config.keys() - {"join_timeout", "multiple_of", "timeout"}):
            _log.warning("--rdzv-conf has %r, which the gradcoord back end ignores", option)
        self._job: Job | None = None
        self._store: AgentStore | None = None
        self._network = contextlib.ExitStack()  # Holds the variables that workers inherit.
        self._closed = False
        self._is_finishing = False

    def get_backend(self) -> str:
        return "gradcoord"

    def get_run_id(self) -> str:
        return self._parameters.run_id

    def next_rendezvous(self) -> RendezvousInfo:
        if self._store is not None:
            self._store.close()
        try:
            while True:
                job = self._join()
                with contextlib.suppress(MembershipChanged):
                    plan = self._share_plan(job)
                    break
        except JobFinished as finished:
            if finished.ranks:  # It was in the last rendezvous, and its workers were cut short.
                raise RendezvousClosedError(
                    f"this node's workers failed or were stopped after another node of job "
                    f"{self._name!r} had finished, so they cannot be restarted together. Their "
                    "own output says why. Start all the nodes again"
                ) from None
            _log.warning("%s", finished)
            # torchrun takes its own RendezvousGracefulExitError for a result, and then crashes.
            raise SystemExit(0) from None
        except Unavailable as error:
            raise RendezvousTimeoutError(str(error)) from None
        except Error as error:
            raise RendezvousConnectionError(str(error)) from None
        # Workers inherit these. Theirs is a new job, so those of the last round cannot disturb it.
        os.environ.update(GRADCOORD_ADDRESS=job.address, GRADCOORD_JOB=plan["job"])
        for name in ("GRADCOORD_RANK", "GRADCOORD_WORLD_SIZE"):
            os.environ.pop(name, None)
        self._store, self._is_finishing = AgentStore(job), False
        master = RendezvousStoreInfo(plan["host"], plan["port"])
        return RendezvousInfo(self._store, job.rank, job.world_size, master)

    def num_nodes_waiting(self) -> int:
        """torchrun restarts its workers if this is not 0, so a lost node counts too."""
        job = self._job
        if job is None or job.closed:
            return 0
        alarm = job._notices.alarm
        if alarm is not None and not isinstance(alarm, ArgumentError):
            _log.warning("%s", alarm)
            return 1
        if self._is_finishing or not (job.newcomers or alarm):
            return 0
        self._is_finishing = not vote_on_restart(job, finished=False)
        if self._is_finishing:
            _log.warning("waiting nodes are not admitted, because a node has finished")
            return 0
        return max(job.newcomers, 1)

    def is_closed(self) -> bool:
        return self._closed

    def set_closed(self) -> None:
        self._closed = True
        self._network.close()
        if self._job is not None:
            self._job.close()

    def shutdown(self) -> bool:
        if self._job is not None and not (self._store is not None and self._store.has_finished):
            self._job.request_leave()  # This node has failed. A spare may take its place.
        self.set_closed()
        return True

    def _join(self) -> Job:
        if self._job is not None:
            self._job.rejoin()
        else:
            self._job = join(self._options, _no_mailbox)
        return self._job

    def _share_plan(self, job: Job) -> dict[str, Any]:
        self._network.close()
        given = self._parameters.local_addr or ""
        own_ip = self._network.enter_context(reachable(job, given))
        job.declare([])  # Now only a step could end the epoch, and agents make none.
        if job.rank == 0:
            plan = {
                "host": given or own_ip,
                "port": get_free_port(),  # type: ignore[no-untyped-call]
                # An earlier run's workers may have left their job behind.
                "job": f"{self._name}.round-{job.epoch}-{secrets.token_hex(2)}",
            }
            job.set_key("plan", json.dumps(plan))
        shared: dict[str, Any] = json.loads(job.get_key("plan", self._timeout_s))
        job.barrier("plan")
        return shared


def _options_of(parameters: RendezvousParameters, timeout_s: int) -> Options:
    options = default_options(_workers_command())
    options.address = parameters.endpoint.strip() or options.address
    if not options.address:
        raise ValueError(
            "--rdzv-backend=gradcoord needs the address of a `gradcoord serve`. Give "
            "--rdzv-endpoint=HOST:PORT, or set GRADCOORD_ADDRESS"
        )
    if parameters.run_id != "none":  # What torchrun passes when it has no --rdzv-id.
        options.job = parameters.run_id
    options.min_workers, options.max_workers = parameters.min_nodes, parameters.max_nodes
    options.multiple_of = _checks.whole("multiple_of", parameters.get_as_int("multiple_of", 1), 32)
    join_timeout_s = parameters.get_as_int("join_timeout")
    options.timeout_ms = _checks.milliseconds("timeout", join_timeout_s or timeout_s)
    options.patient = join_timeout_s is None
    # An agent cannot see the script's checkpoints. So one that was started before the job finished
    # is a latecomer, and one that was started after it runs the script again.
    options.resumable, options.name_recurs = False, True
    return options


def _workers_command() -> list[str]:
    """The script and its arguments, without torchrun's own flags, which differ between nodes.

    torchrun gives them to no back end, so they are taken from the call that makes this one.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "launch_agent":
        frame = frame.f_back
    given = {} if frame is None else frame.f_locals
    program, words = given.get("entrypoint"), [str(word) for word in given.get("args", ())]
    if not isinstance(program, str):
        return []  # A function, which this process's own command leads to.
    if program == os.environ.get("PYTHON_EXEC", sys.executable):
        return [word for word in words[:2] if word not in ("-u", "-m")] + words[2:]
    return [program, *words]


def _no_mailbox() -> NoReturn:
    raise AssertionError("a job that has an address shares no coordinator")
