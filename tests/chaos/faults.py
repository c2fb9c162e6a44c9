"""The faults, and episodes in which up to three of them overlap."""

import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from deployment import MAX_WORKERS, SILENCE_S, WORKERS, Violation

SIGNALS = {"kill": signal.SIGKILL, "term": signal.SIGTERM, "stop": signal.SIGSTOP}


class Harm(IntEnum):
    """The most that a fault may cost."""

    NONE = 0  # The epoch goes on.
    NEW_EPOCH = 1
    REPEATED_STEPS = 2


@dataclass(frozen=True)
class Kind:
    action: str  # One of SIGNALS, a method of the Switch, or "fill".
    target: str
    harm: Harm
    choose: Callable  # From a Random and the Roles to the hosts.

    @property
    def name(self):
        return f"{self.action} {self.target}"


class Roles(NamedTuple):
    coordinators: list  # The leader first.
    workers: list  # By rank as the episode began, and then the spare.


def member(draw, roles):
    """Often rank 0, which writes the log and publishes the checkpoint."""
    return [roles.workers[draw.choice([0, *range(MAX_WORKERS)])]]


def workers(count):
    return lambda draw, roles: draw.sample(roles.workers, count)


def leader(_, roles):
    return roles.coordinators[:1]


def standby(_, roles):
    return roles.coordinators[1:]


def both(_, roles):
    return roles.coordinators


def member_and(choose):
    return lambda draw, roles: member(draw, roles) + choose(draw, roles)


KINDS = (
    Kind("kill", "member", Harm.REPEATED_STEPS, member),
    Kind("kill", "leader", Harm.NONE, leader),
    Kind("term", "member", Harm.NEW_EPOCH, member),
    Kind("stop", "leader", Harm.NONE, leader),
    Kind("stop", "member", Harm.REPEATED_STEPS, member),
    Kind("term", "leader", Harm.NONE, leader),
    Kind("split", "member", Harm.REPEATED_STEPS, member),
    # CTest's run ends here.
    Kind("split", "member and leader", Harm.REPEATED_STEPS, member_and(leader)),
    Kind("kill", "most workers", Harm.REPEATED_STEPS, workers(len(WORKERS) - 1)),
    Kind("kill", "all workers", Harm.REPEATED_STEPS, workers(len(WORKERS))),
    Kind("term", "most workers", Harm.NEW_EPOCH, workers(len(WORKERS) - 1)),
    Kind("kill", "standby", Harm.NONE, standby),
    Kind("kill", "both coordinators", Harm.NONE, both),
    Kind("stop", "both coordinators", Harm.NONE, both),
    # A leader that holds its lease cannot tell this from the death of every worker.
    Kind("split", "leader", Harm.REPEATED_STEPS, leader),
    Kind("estrange", "workers", Harm.REPEATED_STEPS, workers(3)),
    Kind("estrange", "member and coordinators", Harm.REPEATED_STEPS, member_and(both)),
    Kind("fill", "the disk", Harm.NONE, lambda *_: ["disk"]),
)


class Fault:
    """Strikes when it is made, and is undone by a later call of `mend`."""

    def __init__(self, deployment, action, hosts, seconds):
        self.hosts = hosts
        self._deployment, self._action = deployment, action
        self.began = time.monotonic()
        self._until = self.began + seconds
        self._unmended = list(hosts)
        if action == "fill":
            deployment.disk.fill()
        elif action not in SIGNALS:
            getattr(deployment.network, action)(hosts)
        for host in hosts if action in SIGNALS else ():
            if action != "stop":
                deployment.dismiss(host)
            deployment.running[host].send_signal(SIGNALS[action])

    def mend(self):
        """Returns whether the fault is over."""
        deployment = self._deployment
        for host in list(self._unmended) if time.monotonic() >= self._until else ():
            if self._action == "fill":
                deployment.disk.clear()
            elif self._action not in SIGNALS:
                deployment.network.heal([host])
            elif self._action == "stop":
                deployment.running[host].send_signal(signal.SIGCONT)
            elif deployment.has_exited(host):
                deployment.start(host)
            else:
                continue
            self._unmended.remove(host)
        return not self._unmended


def draw_seconds(draw, kind, outlast):
    """A dead process is replaced within or after its grace. A freeze or a partition is either
    ridden out or outlasts every timer."""
    if kind.action in ("kill", "term"):
        return draw.uniform(0, 1)
    return SILENCE_S + draw.uniform(0.3, 1) if outlast else draw.uniform(0.1, SILENCE_S)


def run_episode(deployment, draw, kinds, outlast, say):
    """Strikes with each of `kinds`, the later ones while the job recovers from the earlier. Returns
    once it is whole again, having checked that it lost no more than it had to.

    After a lone kill of a member, returns the seconds until the next epoch's first step.
    """
    first = len(deployment.records) - 1
    ranked = deployment.find_workers()
    faults, pauses = [], []

    def mended():
        epoch = deployment.records[-1]["epoch"]
        if faults and not pauses and epoch != deployment.records[first]["epoch"]:
            pauses.append(time.monotonic() - faults[0].began)
        return all([fault.mend() for fault in faults])  # noqa: C419 (each must be tried)

    for kind in kinds:
        moment = time.monotonic() + draw.uniform(0, 0.6 if faults else 0.05)
        deployment.wait(lambda at=moment: (mended(), time.monotonic() >= at)[1], "a moment")
        hosts = kind.choose(draw, Roles(deployment.find_coordinators(), ranked))
        seconds = draw_seconds(draw, kind, outlast)
        rivals = [fault for fault in faults if set(fault.hosts) & set(hosts)]
        deployment.wait(
            lambda rivals=rivals: mended() or all(fault.mend() for fault in rivals),
            f"the end of the last fault of {hosts}",
        )
        say(f"step {deployment.records[-1]['step']}: {kind.name} {hosts} for {seconds:.2f} s")
        faults.append(Fault(deployment, kind.action, hosts, seconds))
    deployment.wait(mended, "the processes that were signalled to exit")
    is_timed = [kind.name for kind in kinds] == ["kill member"]
    deployment.wait(lambda: not is_timed or (mended() and pauses), "the next step")
    deployment.wait_until_steady()

    records = deployment.records[first:]
    harm = max(kind.harm for kind in kinds)
    epochs = sorted({record["epoch"] for record in records})
    if harm < Harm.NEW_EPOCH and len(epochs) > 1:
        raise Violation(f"faults that touched no worker made the epochs {epochs}")
    steps = [record["step"] for record in records]
    if harm < Harm.REPEATED_STEPS and steps != list(range(steps[0], steps[0] + len(steps))):
        raise Violation(f"no worker was lost, but steps after {steps[0]} were repeated or skipped")
    return pauses[0] if is_timed else None
