"""Thousands of ranks on one server. Each sample has a new server, so that its memory is its own."""

import importlib.util
import sys
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

from .figures import Case, Cases, take_turns
from .programs import Failed, Kind, Program, Setup, Sizes, Stage, allow_connections

RANKS = Sizes(full=[256, 1024, 4096, 16384], quick=[256, 1024, 4096], smoke=[24])
TURNS = Sizes(full=7, quick=3, smoke=1)
JOINING_RANKS = Sizes(full=4096, quick=4096, smoke=24)
JOIN_TURNS = Sizes(full=3, quick=1, smoke=1)
CONTRIBUTIONS = Sizes(full=65536, quick=16384, smoke=72)
DECLARING_RANKS = Sizes(full=1024, quick=1024, smoke=8)
SHARDS = Sizes(full=1000, quick=1000, smoke=11)
GROWTH = 4  # Declaring is also timed with this many times fewer ranks.
WATCH_PAUSE_MS = 2


class Served(NamedTuple):
    join_s: float
    round_ms: float
    cpu_us: float
    rank_kb: float


class Declared(NamedTuple):
    seconds: float
    cpu_s: float
    peak_mib: float
    added_mib: float
    worst_round_ms: float
    worst_idle_round_ms: float


def serve(setup: Setup, kind: Kind, ranks: int, *flags: str, mute: bool = False) -> Served:
    rounds = setup.pick(CONTRIBUTIONS) // ranks
    with Stage(setup) as stage:
        server, address = stage.serve(kind, ranks, *flags)
        empty_bytes = server.resident_bytes()
        load = stage.start(
            "gradcoord-bench-load", kind, address, 0, ranks, ranks, *(["mute"] if mute else [])
        )
        join_s = load.seconds()
        if kind == "gradcoord":
            load.ask("declare 2")
        load.ask("rounds 0")
        cpu_s = server.cpu_seconds()
        seconds = load.ask(f"rounds {rounds}")
        cpu_s = server.cpu_seconds() - cpu_s
        return Served(
            join_s=join_s,
            round_ms=1e3 * seconds / rounds,
            cpu_us=1e6 * cpu_s / ((rounds + 1) * ranks),  # One more round lined the ranks up.
            rank_kb=(server.resident_bytes() - empty_bytes) / ranks / 1e3,
        )


def declare(setup: Setup, ranks: int) -> Declared:
    with Stage(setup) as stage:
        server, address = stage.serve("gradcoord", ranks)
        other = stage.start("gradcoord-bench-rank", address, "other", 0, 1)
        other.line()
        load = stage.start("gradcoord-bench-load", "gradcoord", address, 0, ranks, ranks)
        load.line()
        before_bytes, cpu_s = server.resident_bytes(), server.cpu_seconds()

        other.ask(f"watch {WATCH_PAUSE_MS}")
        seconds = load.ask(f"declare {setup.pick(SHARDS)}")
        worst_s = other.ask("rounds 0")
        other.line()
        peak_bytes, cpu_s = server.resident_bytes(peak=True), server.cpu_seconds() - cpu_s
        load.ask("rounds 1")  # The layout gives the right norm.

        # What the machine alone does to a round.
        other.ask(f"watch {WATCH_PAUSE_MS}")
        time.sleep(min(seconds, 1))
        idle_s = other.ask("rounds 0")
        return Declared(
            seconds=seconds,
            cpu_s=cpu_s,
            peak_mib=peak_bytes / 2**20,
            added_mib=(peak_bytes - before_bytes) / 2**20,
            worst_round_ms=1e3 * worst_s,
            worst_idle_round_ms=1e3 * idle_s,
        )


def serving(setup: Setup, ranks: int) -> Case:
    contenders = {
        "gradcoord": partial(serve, setup, "gradcoord", ranks),
        "with no heartbeats": partial(
            serve, setup, "gradcoord", ranks, "--silence-timeout=1h", mute=True
        ),
        "bare gRPC": partial(serve, setup, "bare", ranks),
        "bare, reading late": partial(serve, setup, "bare", ranks, "late"),
    }
    turns = setup.pick(TURNS if ranks <= setup.pick(JOINING_RANKS) else JOIN_TURNS)
    served = take_turns(contenders, turns)
    ours, bare = served["gradcoord"], served["bare gRPC"]
    case = Case(f"{ranks:,} ranks, each on its own connection")
    cpu = {name: [x.cpu_us for x in samples] for name, samples in served.items()}
    for name, samples in cpu.items():
        case.add(f"CPU a contribution: {name}", "us", samples)
    case.add_ratio("CPU: gradcoord / bare gRPC", cpu["gradcoord"], cpu["bare gRPC"], at_most=1.3)
    case.add_ratio(
        "CPU: with no heartbeats / bare gRPC", cpu["with no heartbeats"], cpu["bare gRPC"]
    )
    case.add("joining: gradcoord", "s", [x.join_s for x in ours])
    case.add("memory a rank: gradcoord", "kB", [x.rank_kb for x in ours], at_most=100)
    case.add("memory a rank: bare gRPC", "kB", [x.rank_kb for x in bare])
    case.add("a round: gradcoord", "ms", [x.round_ms for x in ours])
    case.add("a round: bare gRPC", "ms", [x.round_ms for x in bare])
    return case


def joining(setup: Setup, ranks: int) -> Case:
    def join(kind: Kind) -> float:
        with Stage(setup) as stage:
            _, address = stage.serve(kind, ranks)
            load = stage.start("gradcoord-bench-load", kind, address, 0, ranks, ranks)
            seconds = load.seconds()
            if kind == "gradcoord":
                load.ask("declare 2")  # It fails if any rank was refused or evicted.
            return seconds

    def barrier() -> float:
        command = [sys.executable, "-P", Path(__file__).with_name("tcp_store.py")]
        with (
            Program(*command, "serve") as store,
            Program(*command, "join", int(store.line()), ranks) as load,
        ):
            return load.seconds()

    case = Case(f"{ranks:,} ranks joining at once; all admitted, none evicted")
    contenders = {"gradcoord": lambda: join("gradcoord"), "bare gRPC": lambda: join("bare")}
    if setup.effort == "smoke" or not importlib.util.find_spec("torch"):
        case.skipped.append("torch's TCPStore")
    else:
        contenders["torch's TCPStore, one client after another"] = barrier
    for name, samples in take_turns(contenders, setup.pick(JOIN_TURNS)).items():
        case.add(name, "s", samples, at_most=10 if name == "gradcoord" else None)
    return case


def declaring(setup: Setup, ranks: int) -> Case:
    fewer = ranks // GROWTH
    contenders = {str(count): partial(declare, setup, count) for count in (ranks, fewer)}
    large, small = take_turns(contenders, setup.pick(TURNS)).values()
    case = Case(f"Declaring {ranks:,} ranks of {setup.pick(SHARDS):,} shards, half of them copies")
    case.add("time", "s", [x.seconds for x in large], at_most=5)
    case.add("the coordinator's CPU", "s", [x.cpu_s for x in large])
    case.add("its peak memory", "MiB", [x.peak_mib for x in large], at_most=1024)
    case.add("of which declaring added", "MiB", [x.added_mib for x in large])
    case.add(f"added with {fewer} ranks", "MiB", [x.added_mib for x in small])
    case.add_ratio(
        f"time / that of {fewer} ranks ({GROWTH} is linear)",
        [x.seconds for x in large],
        [x.seconds for x in small],
    )
    case.add("another job's worst round meanwhile", "ms", [x.worst_round_ms for x in large])
    case.add("its worst round afterwards", "ms", [x.worst_idle_round_ms for x in large])
    return case


def run(setup: Setup) -> Cases:
    for ranks in setup.pick(RANKS):
        try:
            allow_connections(ranks)
        except Failed as why:
            if ranks <= setup.pick(JOINING_RANKS):
                raise
            yield Case(f"{ranks:,} ranks", skipped=[str(why)])
        else:
            yield serving(setup, ranks)
    yield joining(setup, setup.pick(JOINING_RANKS))
    yield declaring(setup, setup.pick(DECLARING_RANKS))
