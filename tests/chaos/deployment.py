"""Two coordinators on one store, and a pool of workers that trains one job."""

import contextlib
import json
import os
import re
import signal
import socket
import time

from processes import TIMEOUT_S

COORDINATORS = ("coordinator0", "coordinator1")
MIN_WORKERS, MAX_WORKERS = 2, 4
WORKERS = tuple(f"worker{number}" for number in range(MAX_WORKERS + 1))  # One is a spare.

GRACE_S, LEASE_S, SILENCE_S = 0.3, 1.5, 3.0
# Longer than any outage, so a worker that gives up has found a fault.
WORKER_TIMEOUT_S = 45


class Violation(Exception):
    """The product broke a promise."""


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for reserved in sockets:
            reserved.bind(("127.0.0.1", 0))
        return [reserved.getsockname()[1] for reserved in sockets]


class Deployment:
    """A subclass has the workers: `_start_worker`, `describe_job` and `check`."""

    def __init__(self, processes, network, disk, bin_dir, folder):
        self.network = network
        self.disk = disk
        self.running = {}  # By host.
        self.stuck = 0  # Workers that left a wait of Gloo's by exiting.
        self.records = []  # The job's log so far.
        self._processes = processes
        self._bin_dir = bin_dir
        self._folder = folder
        self._number = 0
        self._job = self._log = None
        self._read_bytes = 0
        self._dismissed = set()
        self._addresses = {
            host: f"{network.address(host)}:{port}"
            for host, port in zip(COORDINATORS, free_ports(len(COORDINATORS)), strict=True)
        }
        for host in COORDINATORS:
            self.start(host)

    def begin_job(self, name, number):
        self._job, self._number, self._log = name, number, self._folder / f"{name}.jsonl"
        self._log.touch()
        self.records, self._read_bytes = [], 0
        for host in WORKERS:
            self.start(host)

    def start(self, host, steps=10**9):
        if host in COORDINATORS:
            command = (
                *(self._bin_dir / "gradcoord", "serve", "--listen", self._addresses[host]),
                *("--state-dir", self._folder / "state", "--allow-unauthenticated"),
                *("--grace", f"{GRACE_S}s", "--lease-duration", f"{LEASE_S}s"),
                *("--silence-timeout", f"{SILENCE_S}s", "--gather", "300ms"),
            )
            process = self._processes.start(*self.network.enter(host), *command)
        else:
            process = self._start_worker(host, ",".join(self._addresses.values()), steps)
        self.running[host] = process
        self._dismissed.discard(host)
        return process

    def close(self):
        for process in self.running.values():
            process.kill()

    def dump_stacks(self):
        """Into the workers' output, if they can."""

    def dismiss(self, host, number=None):
        """From now on its process may exit."""
        self._dismissed.add(host)
        if number:
            self.running[host].send_signal(number)

    def has_exited(self, host):
        """For a dismissed one. A signal may come before the process is ready to catch it."""
        code = self.running[host].returncode
        stopped = (128 + signal.SIGTERM, os.EX_TEMPFAIL) if host in WORKERS else ()
        if code not in (None, 0, -signal.SIGKILL, -signal.SIGTERM, *stopped):
            raise Violation(f"{host} failed: {self.running[host]}")
        return code is not None

    def find_coordinators(self):
        """The one that has begun the highest term, and then the other."""

        def term(host):
            terms = re.findall(r"leading term (\d+)", self.running[host].stderr)
            return max(map(int, terms), default=0)

        return sorted(COORDINATORS, key=term, reverse=True)

    def find_workers(self):
        """For a steady job: in the order of their ranks, and then the spare."""
        ranks = {member["pid"]: member["rank"] for member in self._status()["members"]}
        return sorted(WORKERS, key=lambda host: ranks.get(self.running[host].pid, MAX_WORKERS))

    def _status(self):
        leader = self.find_coordinators()[0]
        status = self._processes.run(
            *(*self.network.enter(leader), self._bin_dir / "gradcoord", "status", "--json"),
            *("--address", self._addresses[leader], "--job", self._job),
        )
        if status.returncode != 0:
            raise Violation(f"the leader of a steady job gave no status: {status}")
        return json.loads(status.stdout)["jobs"][0]

    def wait(self, condition, what):
        """Meanwhile follows the log, and checks that no process exits unbidden."""
        deadline = time.monotonic() + TIMEOUT_S
        while True:
            for host, process in self.running.items():
                if host in self._dismissed or process.returncode is None:
                    continue
                if process.returncode != os.EX_TEMPFAIL:
                    raise Violation(f"{host} exited by itself: {process}")
                self.stuck += 1
                self.start(host)
            self.follow_log()
            if condition():
                return
            if time.monotonic() > deadline:
                self.dump_stacks()
                raise Violation(f"something hangs: waited {TIMEOUT_S} s for {what}")
            time.sleep(0.01)

    def wait_until_steady(self):
        """Until a full pool has taken steps that it cannot have begun before this call."""
        self.follow_log()
        start = len(self.records)

        def steady():
            last = self.records[start:][-3:]
            states = {(record["epoch"], record["world_size"]) for record in last}
            return len(last) == 3 and states == {(last[0]["epoch"], MAX_WORKERS)}

        self.wait(steady, f"steps with {MAX_WORKERS} workers")
        # Or a worker could hang unseen, with the spare in its place.
        self.wait(lambda: self._status().get("unranked"), "the spare")

    def follow_log(self):
        with self._log.open("rb") as log:
            log.seek(self._read_bytes)
            *lines, _ = log.read().split(b"\n")
        for line in lines:
            self._read_bytes += len(line) + 1
            try:
                self._note(json.loads(line))
            except ValueError:
                raise Violation(f"{self._log} has a torn line: {line}") from None

    def _note(self, record):
        self.records.append(record)

    def finish_job(self):
        """Stops the pool, and has a new one finish from its checkpoint. No step may be repeated."""
        self._end(WORKERS, signal.SIGTERM)
        start, last = len(self.records), self.records[-1]["step"]
        # No more than the minimum: one that came after the end would begin the job again.
        finishers = WORKERS[:MIN_WORKERS]
        for host in finishers:
            self.start(host, last + 5)
        self._end(finishers)
        steps = [record["step"] for record in self.records[start:]]
        codes = [self.running[host].returncode for host in finishers]
        if steps != list(range(last + 1, last + 6)) or any(codes):
            raise Violation(f"after step {last} a new pool took {steps} and exited with {codes}")

    def _end(self, hosts, number=None):
        for host in hosts:
            self.dismiss(host, number)
        self.wait(lambda: all(map(self.has_exited, hosts)), f"the exit of {hosts}")
        self.follow_log()
