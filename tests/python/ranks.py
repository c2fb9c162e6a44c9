"""Runs a function on real processes that form a Gloo process group."""

import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import pickle
import sys
import tempfile
import time
import traceback

# Importing these takes seconds, so each rank is forked from a server that has done it once.
PRELOAD = [
    "fork_server",
    "torch",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
    "torch.distributed.tensor.parallel",
    "gradcoord.torch",
    "pytest",
]

# The server does not inherit sys.path.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.environ.get("PYTHONPATH"), os.path.dirname(__file__)])
)

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(PRELOAD)


def preload(*modules):
    """Adds to what the server imports. It counts only before the first run."""
    PRELOAD.extend(modules)
    context.set_forkserver_preload(PRELOAD)


def _main(pipe, store, rank, world_size, timeout, function, arguments):
    # Shows where a rank hangs, just before the test gives up on it.
    faulthandler.dump_traceback_later(timeout - 2, file=sys.__stderr__)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", GRADCOORD_THREADS="1")
    try:
        import torch
        import torch.distributed as dist

        torch.set_num_threads(1)
        if store is not None:
            dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=world_size)
        pipe.send_bytes(pickle.dumps((function(rank, *arguments), None)))
    except BaseException:
        pipe.send_bytes(pickle.dumps((None, traceback.format_exc())))
    # Stays until the test ends it, so that no peer loses a connection that it still needs.
    pipe.poll(None)


def run_ranks(function, world_size, *arguments, process_group=True, may_die=(), timeout=120):
    """Returns `function(rank, *arguments)` of each rank, and fails if any raises or hangs.

    The function must be at a module's top level. A rank in `may_die` that exits gives None.
    """
    with tempfile.TemporaryDirectory() as folder:
        store = os.path.join(folder, "store") if process_group else None
        processes, pipes = [], {}
        try:
            for rank in range(world_size):
                ours, theirs = context.Pipe()
                work = (theirs, store, rank, world_size, timeout, function, arguments)
                process = context.Process(target=_main, args=work)
                process.start()
                processes.append(process)
                theirs.close()
                pipes[ours] = rank
            return _collect(pipes, may_die, time.monotonic() + timeout)
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join()
            for pipe in pipes:
                pipe.close()


def _collect(pipes, may_die, deadline):
    results = [None] * len(pipes)
    waiting = dict(pipes)
    while waiting:
        ready = multiprocessing.connection.wait(list(waiting), deadline - time.monotonic())
        assert ready, f"ranks {sorted(waiting.values())} did not finish"
        for pipe in ready:
            rank = waiting.pop(pipe)
            try:
                results[rank], failure = pickle.loads(pipe.recv_bytes())
            except EOFError:
                assert rank in may_die, f"rank {rank} died"
            else:
                assert failure is None, f"rank {rank} raised:\n{failure}"
    return results
