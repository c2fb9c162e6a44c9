"""Trains through seeded faults of real processes, and checks that the losses do not change."""

import argparse
import contextlib
import os
import random
import shutil
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))  # For hosts.py and processes.py.

from disk import Disk
from hosts import Hosts, obstacle
from reference_pool import ReferencePool
from torch_pool import TorchPool

import network
from deployment import COORDINATORS, WORKERS, Violation
from faults import KINDS, SIGNALS, run_episode
from processes import Processes

# A job ends after so many steps or episodes, and another begins. Late in a long run the learning
# rate is so low that a lost update would hardly show.
JOB_STEPS, JOB_EPISODES = 2000, 30
WEIGHTS = {"member": 6, "leader": 2}  # How often a target is drawn, if not once.
POOLS = {"reference": ReferencePool, "torch": TorchPool}


def parse_arguments():
    parser = argparse.ArgumentParser(prog="scripts/chaos", description=__doc__)
    add = parser.add_argument
    add("--faults", type=int, default=200, help="how many (default %(default)s)")
    add("--seed", type=int, default=1, help="chooses them (default %(default)s)")
    add("--trainer", choices=POOLS, default="reference", help="(default %(default)s)")
    add("--partitions", choices=["yes", "no", "if-allowed"], default="yes", help="(default yes)")
    add("--only-kills", action="store_true", help="kill one member at a time, to time recovery")
    add("--keep", action="store_true", help="keep the logs of a run that passes")
    add("--bin", type=Path, default=Path(__file__).parents[2] / "build/bin", help="the programs")
    arguments = parser.parse_args()
    if not 1 <= arguments.faults <= 100_000:
        parser.error("--faults must be from 1 to 100000")
    return arguments


def can_partition(partitions):
    if partitions == "no" or not (problem := obstacle()):
        return partitions != "no"
    message = f"chaos: cannot make network namespaces ({problem})"
    if partitions == "yes":
        sys.exit(f"{message}. Run it as root, or give --partitions no")
    print(f"{message}, so there will be no partitions")
    return False


def plan_episodes(draw, kinds, count):
    """First each kind alone, for long enough to bite. Then at random, with some overlapping."""

    def pick(among, number):
        return draw.choices(among, [WEIGHTS.get(kind.target, 1) for kind in among], k=number)

    episodes = [([kind], True) for kind in kinds[:count]]
    count -= len(episodes)
    while count > 0:
        # The first is the worst, or few episodes would be without a fault that excuses anything.
        chosen = pick(kinds, 1)
        milder = [kind for kind in kinds if kind.harm <= chosen[0].harm]
        chosen += pick(milder, min(draw.randint(0, 2), count - 1))
        # A new pool rightly refuses a disk that is full.
        if any(kind.target not in ("member", "leader", "the disk") for kind in chosen):
            chosen = [kind for kind in chosen if kind.action != "fill"]
        episodes.append((chosen, draw.random() < 0.5))
        count -= len(chosen)
    return episodes


def disturb(deployment, draw, episodes, say):
    """Returns each job's log, and how long training stood still after each lone kill."""
    logs, pauses = {}, []
    episodes = list(episodes)
    while episodes:
        name = f"job{len(logs)}"
        deployment.begin_job(name, len(logs))
        say(f"{name} begins, with {deployment.describe_job()}")
        deployment.wait_until_steady()
        for _ in range(min(len(episodes), JOB_EPISODES)):
            pauses.append(run_episode(deployment, draw, *episodes.pop(0), say))
            if deployment.records[-1]["step"] >= JOB_STEPS:
                break
        deployment.finish_job()
        logs[name] = deployment.records
    return logs, [pause for pause in pauses if pause is not None]


def run(arguments, processes, folder, disk, hosts):
    started = time.monotonic()

    def say(text):
        print(f"{time.monotonic() - started:6.1f} s  {time.strftime('%T')}  {text}", flush=True)

    switch = network.Switch(hosts, COORDINATORS + WORKERS) if hosts else network.Loopback()
    draw = random.Random(arguments.seed)
    kinds = [kind for kind in KINDS if hosts or kind.action in SIGNALS]
    kinds = [kind for kind in kinds if disk.can_fill or kind.action != "fill"]
    episodes = plan_episodes(draw, kinds, arguments.faults)
    if arguments.only_kills:
        episodes = [
            ([kind], True) for kind in KINDS if kind.name == "kill member"
        ] * arguments.faults
    place = processes, switch, disk, arguments.bin.resolve(), folder
    with contextlib.closing(POOLS[arguments.trainer](*place, seed=arguments.seed)) as pool:
        logs, pauses = disturb(pool, draw, episodes, say)
        summary = pool.check(logs)

    say(f"passed: {arguments.faults} faults in {len(episodes)} episodes, seed {arguments.seed}")
    for name, count in sorted(Counter(k.name for chosen, _ in episodes for k in chosen).items()):
        print(f"{count:6}  {name}")
    lines = sum(map(len, logs.values()))
    distinct = sum(len({record["step"] for record in log}) for log in logs.values())
    epochs = sum(len({record["epoch"] for record in log}) for log in logs.values())
    print(f"jobs: {len(logs)}; epochs: {epochs}; steps: {distinct}; repeated: {lines - distinct}")
    print(summary)
    print(f"workers that exited because Gloo was stuck: {pool.stuck}")
    if pauses:
        typical, worst = statistics.median(pauses), max(pauses)
        print(f"{len(pauses)} kills, to the next step: median {typical:.2f} s, worst {worst:.2f} s")


def main():
    arguments = parse_arguments()
    partitions = can_partition(arguments.partitions)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    folder = Path(tempfile.mkdtemp(prefix="gradcoord-chaos-"))
    (folder / "output").mkdir()
    env = {k: v for k, v in os.environ.items() if k.endswith(("PATH", "SAN_OPTIONS"))}
    processes = Processes(folder / "output", env)
    keep = arguments.keep
    try:
        with (
            Disk(folder / "checkpoints", can_fill=partitions and os.geteuid() == 0) as disk,
            Hosts(processes) if partitions else contextlib.nullcontext() as hosts,
        ):
            run(arguments, processes, folder, disk, hosts)
    except Violation as violation:
        keep = True
        sys.exit(f"chaos: with seed {arguments.seed}, {violation}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    finally:
        processes.close()
        if keep:
            print(f"the logs are in {folder}", flush=True)
        else:
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()
