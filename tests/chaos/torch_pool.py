"""A pool of run_elastic's workers, forked from a process that has imported torch once."""

import ctypes
import faulthandler
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import verdict
from deployment import MAX_WORKERS, MIN_WORKERS, WORKER_TIMEOUT_S, WORKERS, Deployment, Violation
from processes import freeze

TOLERANCE = 1e-9
ENGINES = ("ddp", "hsdp", "fsdp")
_PR_SET_PDEATHSIG = 1


def _in_child(output, host_pid, *arguments):
    libc = ctypes.CDLL(None)
    libc.prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    faulthandler.register(signal.SIGQUIT, 2, chain=True)
    kinds = ("user",) * (os.geteuid() != 0) + ("net", "uts", "mnt") if host_pid else ()
    for namespace in [os.open(f"/proc/{host_pid}/ns/{kind}", os.O_RDONLY) for kind in kinds]:
        if libc.setns(namespace, 0) != 0:
            sys.exit("cannot enter the host")
    import torch_worker

    torch_worker.work(*arguments)


def _undisturbed(steps):
    import torch_worker

    return torch_worker.undisturbed(steps)


class Forked:
    """What a Deployment uses of a Process."""

    def __init__(self, context, output, *arguments):
        output.touch()
        self._output = output
        self._process = context.Process(target=_in_child, args=(output, *arguments), daemon=True)
        self._process.start()
        self.pid = self._process.pid

    @property
    def returncode(self):
        return self._process.exitcode

    def send_signal(self, number):
        if self.returncode is None:
            freeze(self.pid) if number == signal.SIGSTOP else os.kill(self.pid, number)

    def dump_stacks(self):
        self.send_signal(signal.SIGQUIT)
        self._process.join(5)

    def kill(self):
        self._process.kill()
        self._process.join()

    def __repr__(self):
        return f"{self._output} (exit code {self.returncode})\n{self._output.read_text()[-4000:]}"


class TorchPool(Deployment):
    def __init__(self, *place, seed):
        super().__init__(*place)
        self._first = seed - 1
        self._started = 0
        self._logged = {}
        # One thread, or a child could not enter a namespace.
        paths = [os.environ.get("PYTHONPATH"), str(Path(__file__).parent)]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", GRADCOORD_THREADS="1")
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["torch_worker"])

    def describe_job(self):
        return ENGINES[(self._first + self._number) % len(ENGINES)]

    def dump_stacks(self):
        for host in WORKERS:
            self.running[host].dump_stacks()

    def check(self, logs):
        steps = max(record["step"] for log in logs.values() for record in log)
        with self._context.Pool(1) as helper:
            alone = helper.apply(_undisturbed, (steps,))
        for name, log in logs.items():
            for record in log:
                if record["samples"] != alone[record["step"] - 1]["samples"]:
                    raise Violation(f"{name} lost a sample, or trained on one twice: {record}")
        error = max(verdict.check(name, log, alone, TOLERANCE) for name, log in logs.items())
        return f"worst relative error of a loss: {error:.1e}; allowed: {TOLERANCE:.1e}"

    def _start_worker(self, host, address, steps):
        options = {"address": address, "job": self._job, "timeout": WORKER_TIMEOUT_S}
        options |= {"min_workers": MIN_WORKERS, "max_workers": MAX_WORKERS}
        options |= {"checkpoint": self.disk.path / self._job, "checkpoint_every": 10}
        self._started += 1
        output = self._folder / "output" / f"{self._started}-{host}"
        work = self.describe_job(), steps, self._log, options
        return Forked(self._context, output, self.network.pid(host), *work)

    def _note(self, record):
        """Every rank logs, so that no step can go unseen."""
        key = self._job, record["epoch"], record["step"]
        if key not in self._logged:
            self.records.append(record)
        if self._logged.setdefault(key, record) != record:
            raise Violation(f"the ranks disagree: {record} and {self._logged[key]}")
