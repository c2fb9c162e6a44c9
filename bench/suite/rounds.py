"""One step round among a few processes, beside the unchecked ways to sum one number."""

import importlib.util
import os
import pwd
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from .figures import Case, Cases, take_turns
from .programs import Failed, Program, Setup, Sizes, Stage, ask_all, output_of

PROCESSES = Sizes(full=[2, 4, 8], quick=[2, 4, 8], smoke=[3])
TURNS = Sizes(full=21, quick=5, smoke=2)
ROUNDS = Sizes(full=1000, quick=400, smoke=10)
GLOO_SHARE = 10  # Its rounds are long, so a batch has this many times fewer.

MPI_OVER_TCP = [
    *("--oversubscribe", "--bind-to", "none"),
    *("--mca", "pml", "ob1"),
    *("--mca", "btl", "tcp,self"),
    *("--mca", "coll", "basic,libnbc,tuned"),  # The others can use shared memory.
    *("--mca", "btl_tcp_if_include", "lo"),
    *("--mca", "oob_tcp_if_include", "lo"),
]

# Runs a batch of rounds, and returns the microseconds of one.
Contender = Callable[[], float]


class Absent(Exception):
    """A peer is not installed."""


def batch_of(programs: list[Program], rounds: int) -> Contender:
    for program in programs:
        program.line()

    def batch() -> float:
        return 1e6 * ask_all(programs, f"rounds {rounds}") / rounds

    batch()
    return batch


def coordinated(stage: Stage, size: int, rounds: int) -> Contender:
    _, address = stage.serve("gradcoord", size)
    ranks = [stage.start("gradcoord-bench-rank", address, "rounds", r, size) for r in range(size)]
    return batch_of(ranks, rounds)


def bare(stage: Stage, size: int, rounds: int, flags: Sequence[str] = ()) -> Contender:
    _, address = stage.serve("bare", size, *flags)
    ranks = [stage.start("gradcoord-bench-load", "bare", address, r, 1, size) for r in range(size)]
    return batch_of(ranks, rounds)


def gloo(stage: Stage, size: int, rounds: int) -> Contender:
    if not importlib.util.find_spec("torch"):
        raise Absent(f"{sys.executable} has no torch")
    store = Path(stage.enter_context(tempfile.TemporaryDirectory())) / "store"
    program = Program(sys.executable, Path(__file__).with_name("gloo_ranks.py"), store, size)
    return batch_of([stage.enter_context(program)], rounds // GLOO_SHARE)


def mpi(stage: Stage, size: int, rounds: int) -> Contender:
    """Its ranks spin while they wait, so each batch has its own, and none is left to run."""
    compiler, launcher = (
        shutil.which(f"{x}.openmpi") or shutil.which(x) for x in ("mpicc", "mpirun")
    )
    if not compiler or not launcher or "Open" not in output_of([launcher, "--version"]):
        raise Absent("it is not installed")
    folder = Path(stage.enter_context(tempfile.TemporaryDirectory()))
    program = folder / "mpi_round"
    try:
        output_of([compiler, "-O2", Path(__file__).parents[1] / "wire/mpi_round.c", "-o", program])
    except Failed as error:
        raise Absent(f"its development files do not work: {error}") from None
    # mpirun is not to be run as root, which is the only user of many containers.
    user = pwd.getpwnam("nobody") if os.geteuid() == 0 else None
    if user:
        for path in (folder, program):
            os.chown(path, user.pw_uid, user.pw_gid)
    command = [launcher, "-n", size, *MPI_OVER_TCP, program, rounds]
    return lambda: 1e6 * float(output_of(command, folder, user)) / rounds


def run(setup: Setup) -> Cases:
    starters: dict[str, Callable[[Stage, int, int], Contender]] = {
        "gradcoord": coordinated,
        "bare gRPC": bare,
        "bare, reading late": partial(bare, flags=["late"]),
    }
    if setup.effort != "smoke":
        starters |= {"torch Gloo": gloo, "Open MPI": mpi}
    for size in setup.pick(PROCESSES):
        case = Case(f"One step round, {size} processes")
        with Stage(setup) as stage:
            contenders = {}
            for name, start in starters.items():
                try:
                    contenders[name] = start(stage, size, setup.pick(ROUNDS))
                except Absent as why:
                    case.skipped.append(f"{name}, because {why}")
            times = take_turns(contenders, setup.pick(TURNS))
        for name, samples in times.items():
            case.add(name, "us", samples)
        ours = times["gradcoord"]
        case.add_ratio("gradcoord / bare gRPC", ours, times["bare gRPC"], at_most=1.3)
        case.add_ratio("gradcoord / bare, reading late", ours, times["bare, reading late"])
        if "torch Gloo" in times:
            case.add_ratio("torch Gloo / gradcoord", times["torch Gloo"], ours, at_least=5)
        if "Open MPI" in times:
            case.add_ratio("gradcoord / Open MPI", ours, times["Open MPI"])
        yield case
