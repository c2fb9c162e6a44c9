"""Runs a script under the real torchrun, on loopback."""

import os
import socket
import subprocess
import sys


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return str(free.getsockname()[1])


def torchrun(script, *arguments, ranks=2, env=None, timeout=300):
    """Returns what the ranks printed, and fails unless all succeed."""
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", script, *arguments]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | (env or {})
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        finally:
            process.terminate()  # Unlike a kill, this lets torchrun end its workers.
    assert process.returncode == 0, output
    return output
