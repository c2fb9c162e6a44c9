"""Gloo loses a send when its peer goes between asking for the data and getting it."""

import contextlib
import os
import signal
import socket
import struct
import threading
import time

import pytest
import torch
import torch.distributed as dist

import gradcoord.torch

from processes import freeze, wait_for


def _reset_connections_at_exit():
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            each = socket.socket(fileno=int(name))
            each.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            each.detach()


def _work(folder, kind, options):
    def train(epoch):
        if epoch.world_size == 1:
            return "alone"
        pids = epoch.job.all_gather([os.getpid()])
        data = torch.zeros(8)
        if epoch.rank == 1:
            wait_for((folder.parent / "sent").exists)
            freeze(int(pids[0][0]))
            _pending = (
                dist.irecv(data, 0) if kind == "send" else dist.all_reduce(data, async_op=True)
            )
            time.sleep(0.2)  # Nothing shows when Gloo's thread has asked.
            _reset_connections_at_exit()
            os._exit(9)
        posted = threading.Timer(0.2, (folder.parent / "sent").touch)
        posted.start()
        if kind == "unawaited":
            dist.all_reduce(data, async_op=True)
            posted.join()
            return epoch.job.barrier()
        return dist.send(data, 1) if kind == "send" else dist.all_reduce(data)

    print("returned", gradcoord.torch.run_elastic(train, backend="gloo", **options))


@pytest.mark.parametrize("kind", ["sum", "send", "unawaited"])
def test_worker_does_not_wait_for_gloos_timeout(pool, serve, kind):
    options = {"address": serve("--gather", "60s").address, "job": "job"}
    workers = [pool.add(_work, kind, options | {"min_workers": 1, "max_workers": 2}) for _ in "ab"]
    wait_for(lambda: any(each.process.exitcode == 9 for each in workers), workers)
    (survivor,) = (each for each in workers if each.process.exitcode is None)
    survivor.send_signal(signal.SIGCONT)
    # A Gloo that does not lose the send fails the call, and the worker then goes on.
    outcomes = {0: "returned alone"} | ({} if kind == "unawaited" else {75: "Gloo lost a send"})
    assert outcomes[survivor.wait()] in survivor.output, survivor
