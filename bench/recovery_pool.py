"""The processes of one training job, and the steps that they report."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

Process = subprocess.Popen[bytes]


class Step(NamedTuple):
    step: int
    world_size: int
    epoch: int


class NoStep(Exception):
    """The job did not take the step that was waited for."""


def free_address() -> str:
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{reserved.getsockname()[1]}"


def family_of(pid: int) -> list[int]:
    """It and its descendants. torchrun gives its workers sessions of their own."""
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            parents[int(stat.parent.name)] = int(stat.read_bytes().rpartition(b")")[2].split()[1])
    family = [pid]
    for member in family:
        family += [child for child, parent in parents.items() if parent == member]
    return family


class Pool:
    """Every process appends its output to one file, in which a JSON line is a step."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self.folder = folder
        self.output = folder / "output"
        self.output.touch()
        self.furthest = 0  # The highest step so far.
        self._read_bytes = 0
        self._started: list[Process] = []

    def start(self, command: Sequence[object], **variables: str) -> Process:
        env = {k: v for k, v in os.environ.items() if not k.startswith("GRADCOORD_")}
        env |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"} | variables
        with self.output.open("ab") as output:
            words = [str(word) for word in command]
            process = subprocess.Popen(words, env=env, stdout=output, stderr=output)
        self._started.append(process)
        return process

    def kill(self, process: Process) -> None:
        """As when its machine dies, except that the kernel closes its connections."""
        if process.poll() is None:
            process.send_signal(signal.SIGSTOP)  # So that it starts no more children.
            for pid in family_of(process.pid):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        process.wait()

    def close(self) -> None:
        for process in self._started:
            self.kill(process)

    def read_steps(self) -> list[Step]:
        """Those reported since the last call."""
        with self.output.open("rb") as output:
            output.seek(self._read_bytes)
            *lines, _ = output.read().split(b"\n")
        self._read_bytes += sum(len(line) + 1 for line in lines)
        decode = json.JSONDecoder().raw_decode  # Another's output may follow on the line.
        records = [decode(x.decode(errors="replace"))[0] for x in lines if x.startswith(b'{"step"')]
        steps = [Step(*(record[name] for name in Step._fields)) for record in records]
        self.furthest = max([self.furthest, *(step.step for step in steps)])
        return steps

    def wait_for(self, wanted: Callable[[Step], bool], limit_s: float) -> Step:
        deadline = time.monotonic() + limit_s
        while time.monotonic() < deadline:
            if found := [step for step in self.read_steps() if wanted(step)]:
                return found[-1]
            time.sleep(0.005)
        raise NoStep
