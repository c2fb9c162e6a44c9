"""Times a job's next committed step after a worker's SIGKILL, and after its coordinator's restart.

`scripts/bench recovery` builds what it needs and runs it, in about 4 minutes. Each job has 3
workers on this machine, needs 2, and saves every 100 steps. gradcoord runs with its default timers.
Under torchrun a worker is a node: an agent and its one process, and never the rendezvous's host.
"""

import argparse
import contextlib
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from recovery_pool import NoStep, Pool, Process, free_address

ROOT = Path(__file__).resolve().parents[1]
TEXT = ROOT / "README.md"
MIN_WORKERS, MAX_WORKERS = 2, 3
START_LIMIT_S = 60

KILL = "a worker's SIGKILL"
CATCH_UP = "the same, to a step not taken before"
RESTART = "the coordinator's restart"

# For each event, the seconds of each trial; None if no step came within the limit.
Times = dict[str, list[float | None]]


def trials_within(most: int, budget_s: float) -> Iterator[int]:
    """None but the first begins after the budget, so a slow machine makes fewer."""
    deadline = time.monotonic() + budget_s
    return (trial for trial in range(most) if trial == 0 or time.monotonic() < deadline)


def time_kill(pool: Pool, victim: Process, times: Times, limit_s: float) -> None:
    before = pool.wait_for(lambda step: step.world_size == MAX_WORKERS, START_LIMIT_S)
    # Anywhere between two checkpoints.
    due = before.step + random.randint(10, 109)
    pool.wait_for(lambda step: step.step >= due, START_LIMIT_S)
    start = time.monotonic()
    pool.kill(victim)
    furthest = pool.furthest + 1  # One more may have committed.
    try:
        pool.wait_for(lambda step: step.epoch != before.epoch, limit_s)
    except NoStep:
        times[KILL].append(None)
        return
    times[KILL].append(time.monotonic() - start)
    pool.wait_for(lambda step: step.step > furthest, START_LIMIT_S)
    times[CATCH_UP].append(time.monotonic() - start)


def time_gradcoord(pool: Pool, build: Path, worker: Sequence[object], trials: int) -> Times:
    address = free_address()
    serve = (build / "bin/gradcoord", "serve", "--listen", address)
    serve_stored = (*serve, "--state-dir", pool.folder / "state")
    command = (*worker, "--steps", 10**9, "--checkpoint", pool.folder / "saved")
    limits = ("--min-workers", MIN_WORKERS, "--max-workers", MAX_WORKERS)

    def start_worker() -> Process:
        path = str(build / "python")
        return pool.start((*command, *limits), GRADCOORD_ADDRESS=address, PYTHONPATH=path)

    times: Times = defaultdict(list)
    coordinator = pool.start(serve_stored)
    workers = [start_worker() for _ in range(MAX_WORKERS)]
    pool.wait_for(lambda step: step.world_size == MAX_WORKERS, START_LIMIT_S)
    for _ in trials_within(trials, 15):
        pool.kill(coordinator)
        time.sleep(random.uniform(0.5, 1.5))  # The workers' retries slow down meanwhile.
        pool.read_steps()
        start = time.monotonic()
        coordinator = pool.start(serve_stored)
        try:
            pool.wait_for(lambda _: True, 20)
            times[RESTART].append(time.monotonic() - start)
        except NoStep:
            times[RESTART].append(None)
    for trial in trials_within(trials, 25):
        if trial > 0:
            workers.append(start_worker())
        time_kill(pool, workers.pop(random.randrange(MAX_WORKERS)), times, 20)
    return times


def time_torchrun(pool: Pool, timers: str, times: Times, limit_s: float) -> None:
    """One trial: with the default timers, letting a node back in would take as long again."""
    launcher = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=1")
    job = (f"--nnodes={MIN_WORKERS}:{MAX_WORKERS}", "--max-restarts=10", "--local-addr=127.0.0.1")
    meeting = ("--rdzv-backend=c10d", f"--rdzv-endpoint={free_address()}", "--rdzv-id=bench")
    script = (Path(__file__).with_name("recovery_stock.py"), TEXT, pool.folder / "saved.pt")
    nodes = [
        pool.start(
            (*launcher, *job, *meeting, f"--rdzv-conf=is_host={node == 0}{timers}", *script),
            # Without it, restarted workers often dial the last round's addresses, and fail again.
            TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1",
        )
        for node in range(MAX_WORKERS)
    ]
    time_kill(pool, nodes[-1], times, limit_s)


def report(job: str, times: Times) -> None:
    for event in (KILL, CATCH_UP, RESTART):
        trials = times.get(event, [])
        took = [seconds for seconds in trials if seconds is not None]
        if not trials:
            continue
        figures = (statistics.median(took), min(took), max(took)) if took else ()
        cells = "".join(f"{figure:9.2f}" for figure in figures)
        lost = f"  ({len(trials) - len(took)} never recovered)" if took != trials else ""
        print(f"{job:26}{event:38}{len(trials):6}{cells}{lost}", flush=True)


def main() -> None:
    jobs = ("reference", "pytorch", "tuned", "default")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--build", type=Path, default=ROOT / "build", help="the build folder")
    parser.add_argument("--only", choices=jobs, action="append", help="one job; may be repeated")
    arguments = parser.parse_args()
    build, chosen = arguments.build.resolve(), arguments.only or jobs
    if not (build / "bin/gradcoord-worker").exists():
        sys.exit(f"{build} has no bin/gradcoord-worker; run scripts/test first")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))

    reference = (build / "bin/gradcoord-worker", "--data", TEXT, "--log", "/dev/stdout")
    example = (sys.executable, ROOT / "examples/elastic.py", TEXT)
    tuned = ",last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=2"
    print(f"{'job':26}{'seconds to the next step, after':38}trials   median    least     most")
    with tempfile.TemporaryDirectory(prefix="gradcoord-recovery-") as scratch:
        pools: list[Pool] = []

        def new_pool() -> contextlib.closing[Pool]:
            pools.append(Pool(Path(scratch) / str(len(pools))))
            return contextlib.closing(pools[-1])

        try:
            for key, name, worker, trials in (
                ("reference", "reference worker", reference, 9),
                ("pytorch", "PyTorch on gradcoord", example, 5),
            ):
                if key in chosen:
                    with new_pool() as pool:
                        report(name, time_gradcoord(pool, build, worker, trials))
            for key, timers, trials, budget_s in (("tuned", tuned, 3, 40), ("default", "", 2, 65)):
                times: Times = defaultdict(list)
                for _ in trials_within(trials if key in chosen else 0, budget_s):
                    with new_pool() as pool:
                        time_torchrun(pool, timers, times, limit_s=budget_s)
                report(f"torchrun, {key} timers", times)
        except NoStep:
            last_words = pools[-1].output.read_text(errors="replace")[-4000:]
            sys.exit(f"a job took no step for {START_LIMIT_S} s. Its output ends:\n{last_words}")


if __name__ == "__main__":
    main()
