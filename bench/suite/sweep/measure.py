"""measure.py ADDRESS TURNS RANKS [REGEX]: times the rows for so many ranks whose calls match.

Each rank has one thread. A process alone is timed by its CPU, and several by the clock.
"""

import contextlib
import ctypes
import gc
import json
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

import gradcoord

from ..figures import take_turns
from . import coverage, losses, rounds, settings, steps  # noqa: F401
from .table import ROWS, Pair, Place, Work

SAMPLE_S = 0.01  # Work that is shorter is repeated.
M_MMAP_THRESHOLD = -3


def times(pair: Pair, turns: int, ranks: int) -> list[list[float]]:
    clock = time.process_time if ranks == 1 else time.perf_counter

    def sample(work: Work, repeats: int) -> float:
        if ranks > 1:
            dist.barrier()
        start = clock()
        for _ in range(repeats):
            work()
        return (clock() - start) / repeats

    start = clock()
    found, wanted = (work() for work in pair)
    longest = torch.tensor(clock() - start)
    if wanted is not None:
        torch.testing.assert_close(found, wanted, rtol=1e-2, atol=1e-4, check_dtype=False)
    del found, wanted
    if ranks > 1:
        dist.all_reduce(longest, dist.ReduceOp.MAX)
    repeats = 1 + int(2 * SAMPLE_S / float(longest))
    contenders = {
        "ours": lambda: sample(pair[0], repeats),
        "plain": lambda: sample(pair[1], repeats),
    }
    return list(take_turns(contenders, turns).values())


def measure(address: str, turns: int, rank: int, ranks: int, text: str, folder: Path) -> None:
    torch.set_num_threads(1)
    if ranks > 1:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    gc.freeze()  # Or each collection would walk all that torch has imported.
    called = set[str]()
    with gradcoord.connect(address, job=folder.name, rank=rank, world_size=ranks) as job:
        for row in (row for row in ROWS if row.ranks == ranks and re.search(text, row.calls)):
            sizes, samples = [row.small, row.usual, 10 * row.usual][: 3 if turns else 1], []
            for size in sizes:
                torch.manual_seed(0)
                with contextlib.nullcontext() if turns else coverage.noting(called):
                    samples.append(times(row.make(size, Place(job, folder)), turns, ranks))
                if turns:
                    gc.collect()
            ours, plain = zip(*samples, strict=True)
            calls = row.calls if ranks == 1 else f"{row.calls} on {ranks} ranks"
            line = {"calls": calls, "peer": row.peer, "unit": row.unit, "sizes": sizes}
            if rank == 0:
                print(json.dumps(line | {"ours": ours, "plain": plain}), flush=True)
    if rank == 0 and not turns:
        print(json.dumps({"public": coverage.python_calls(), "called": [*called]}), flush=True)


def main(address: str, turns: int, ranks: int, text: str = "") -> None:
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "GRADCOORD_THREADS": "1"}
    # By default glibc raises this as it goes, and then only the largest size pays for new pages.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 20)
    with tempfile.TemporaryDirectory(prefix="sweep") as folder:
        context = torch.multiprocessing.get_context("fork")
        others = [
            context.Process(
                target=measure, args=(address, turns, rank, ranks, text, Path(folder)), daemon=True
            )
            for rank in range(1, ranks)
        ]
        for other in others:
            other.start()
        measure(address, turns, 0, ranks, text, Path(folder))
        for other in others:
            other.join()
    print("null", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), *sys.argv[4:])
