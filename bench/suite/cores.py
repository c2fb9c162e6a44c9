"""What a second thread gains the coordinator, when it has the machine to itself.

A load generator would take one of few cores. So the contributions are sent while the coordinator is
stopped, and it answers them while the generator is stopped.
"""

import os
import time
from collections.abc import Callable

from .figures import Case, Cases, take_turns
from .programs import Setup, Sizes, Stage, allow_connections

RANKS = Sizes(full=4096, quick=4096, smoke=300)
TURNS = Sizes(full=15, quick=5, smoke=1)
MOST_THREADS = 8


def lone_round(stage: Stage, ranks: int, threads: int) -> Callable[[], float]:
    # No heartbeats, so that nothing but the round is timed.
    flags = [f"--threads={threads}", "--silence-timeout=1h"]
    server, address = stage.serve("gradcoord", ranks, *flags)
    load = stage.start("gradcoord-bench-load", "gradcoord", address, 0, ranks, ranks, "mute")
    load.line()
    load.ask("declare 2")

    def milliseconds() -> float:
        server.wait_until_idle()
        server.stop()
        load.tell("rounds 0")
        load.wait_until_idle()
        load.stop()
        start = time.perf_counter()
        server.resume()
        end = server.wait_until_idle()
        load.resume()
        load.line()
        return 1e3 * (end - start)

    milliseconds()
    return milliseconds


def run(setup: Setup) -> Cases:
    ranks = setup.pick(RANKS)
    allow_connections(ranks)
    cores = len(os.sched_getaffinity(0))
    counts = [count for count in (1, 2, 4, MOST_THREADS) if count <= max(cores, 2)]
    with Stage(setup) as stage:
        contenders = {f"--threads={count}": lone_round(stage, ranks, count) for count in counts}
        times = take_turns(contenders, setup.pick(TURNS))
    case = Case(f"The coordinator alone on {cores} cores: a round of {ranks:,} ranks")
    for name, samples in times.items():
        case.add(name, "ms", samples)
    one, *more = times
    for name in more:
        case.add_ratio(f"{one} / {name}", times[one], times[name])
    yield case
