"""gloo_ranks.py STORE_FILE WORLD_SIZE: ranks that sum one float64 with torch's Gloo.

They answer `rounds N` as gradcoord-bench-rank does. They are forked, to import torch only once.
"""

import multiprocessing
import os
import sys
import time
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist


def serve(store: str, rank: int, size: int, pipe: Connection) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    value = torch.zeros(1, dtype=torch.float64)
    # Through NumPy, so that setting and checking the value costs next to nothing.
    view = value.numpy()
    pipe.send(0.0)
    while True:
        rounds = pipe.recv()
        dist.all_reduce(value)
        start = time.perf_counter()
        for number in range(rounds):
            view[0] = rank + number
            dist.all_reduce(value)
            if view[0] != size * (number + (size - 1) / 2):
                sys.exit(f"round {number} gave a sum of {view[0]}")
        pipe.send(time.perf_counter() - start)


def main(store: str, size: int) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    context = multiprocessing.get_context("fork")
    pipes = []
    for rank in range(size):
        ours, theirs = context.Pipe()
        context.Process(target=serve, args=(store, rank, size, theirs), daemon=True).start()
        theirs.close()
        pipes.append(ours)
    while True:
        print(max(pipe.recv() for pipe in pipes), flush=True)
        if not (command := sys.stdin.readline()):
            return
        for pipe in pipes:
            pipe.send(int(command.split()[1]))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
