"""Whether a coordinator's memory and descriptors stay flat, with its metrics and status page on."""

import http.client
import time
from collections.abc import Sequence
from contextlib import closing

from .figures import Case, Cases
from .programs import Failed, Program, Setup, Sizes, Stage, ask_all

JOBS = Sizes(full=100, quick=100, smoke=3)
WAVES = Sizes(full=10, quick=4, smoke=2)
WAVE_ROUNDS = Sizes(full=200, quick=50, smoke=2)
ROUNDS = Sizes(full=1_000_000, quick=100_000, smoke=20)
BATCHES = 10
RANKS = 2
FLAGS = ["--http=127.0.0.1:0"]
FLAT_MIB = 2

Usage = tuple[int, int]  # Resident bytes, and descriptors.


def usage_of(program: Program) -> Usage:
    return program.resident_bytes(), program.descriptors()


def observe(http_address: str) -> None:
    """Before every sample, since the last request's socket is kept until the next comes."""
    for path in ("/metrics", "/"):
        with closing(http.client.HTTPConnection(http_address)) as connection:
            connection.request("GET", path)
            reply = connection.getresponse()
            if reply.status != http.HTTPStatus.OK or not reply.read():
                raise Failed(f"{path} was answered with {reply.status}")


def add_growth(case: Case, who: str, samples: Sequence[Usage]) -> None:
    """Over the second half, by when the allocator's pools and the page's history have filled."""
    middle, last = samples[len(samples) // 2 - 1], samples[-1]
    case.add(f"{who}: memory at the end", "MiB", [last[0] / 2**20])
    case.add("  its growth in the second half", "MiB", [(last[0] - middle[0]) / 2**20], FLAT_MIB)
    case.add("  descriptors at the end", "", [last[1]])
    case.add("  their growth since the first sample", "", [last[1] - samples[0][1]], 0)


def start_jobs(stage: Stage, address: str, names: Sequence[str]) -> list[Program]:
    ranks = [
        stage.start("gradcoord-bench-rank", address, name, rank, RANKS)
        for name in names
        for rank in range(RANKS)
    ]
    for rank in ranks:
        rank.line()
    return ranks


def many_jobs(setup: Setup) -> Case:
    jobs, waves, rounds = setup.pick(JOBS), setup.pick(WAVES), setup.pick(WAVE_ROUNDS)
    case = Case(f"{jobs} jobs of {RANKS} processes at once, killed and replaced {waves} times")
    rates, samples = [], []
    with Stage(setup) as stage:
        server, address = stage.serve("gradcoord", RANKS, *FLAGS)
        http_address = server.line().split()[-1]
        for wave in range(waves):
            with Stage(setup) as short:
                ranks = start_jobs(short, address, [f"job-{wave}-{i}" for i in range(jobs)])
                start = time.perf_counter()
                ask_all(ranks, f"rounds {rounds}")
                rates.append(jobs * (rounds + 1) / (time.perf_counter() - start))
                observe(http_address)
                samples.append(usage_of(server))
    case.add("rounds of all jobs", "/s", rates)
    add_growth(case, "the coordinator", samples)
    return case


def long_job(setup: Setup) -> Case:
    rounds = setup.pick(ROUNDS)
    case = Case(f"{rounds:,} rounds of one job of {RANKS} processes")
    times, servers, workers = [], [], []
    with Stage(setup) as stage:
        server, address = stage.serve("gradcoord", RANKS, *FLAGS)
        http_address = server.line().split()[-1]
        ranks = start_jobs(stage, address, ["long"])
        for _ in range(BATCHES):
            times.append(1e6 * ask_all(ranks, f"rounds {rounds // BATCHES}") * BATCHES / rounds)
            observe(http_address)
            servers.append(usage_of(server))
            workers.append(usage_of(ranks[0]))
    case.add("a round", "us", times)
    add_growth(case, "the coordinator", servers)
    add_growth(case, "a worker", workers)
    return case


def run(setup: Setup) -> Cases:
    yield many_jobs(setup)
    yield long_job(setup)
