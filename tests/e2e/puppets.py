"""Drives puppets: real worker processes that make whichever calls they are sent."""

import itertools
import json
import os
import select
import signal
import socket
import struct
import subprocess
import time
from dataclasses import dataclass
from types import SimpleNamespace

from processes import TIMEOUT_S, wait_for

# No timer runs out, however busy the machine is. A test shortens the one that it is about.
PATIENT = {"grace": "10m", "silence_timeout": "10m", "settle": "10m"}

_FORMATS = {"float16": "e", "bfloat16": "f", "float32": "f", "float64": "d"}


@dataclass(eq=False)
class Tensor:
    """A gradient buffer. Its type must hold its values exactly."""

    values: list
    dtype: str = "float32"

    def to_bytes(self):
        words = [struct.pack("<" + _FORMATS[self.dtype], value) for value in self.values]
        data = b"".join(word[2:] if self.dtype == "bfloat16" else word for word in words)
        exact = [float(value).hex() for value in self.values]
        assert [value.hex() for value in self.read(data)] == exact, f"{self} would be rounded"
        return data

    def read(self, data):
        if self.dtype == "bfloat16":
            data = b"".join(b"\0\0" + data[i : i + 2] for i in range(0, len(data), 2))
        return [value for (value,) in struct.iter_unpack("<" + _FORMATS[self.dtype], data)]


@dataclass
class View:
    """Part of a tensor, so that two gradients can share memory."""

    tensor: Tensor
    offset: int
    size: int


@dataclass
class Error:
    kind: str
    message: str
    ranks: list


@dataclass
class Reply:
    value: object
    error: Error | None
    buffers: list  # The values of each tensor afterwards: gradients, and then `out` buffers.
    unchanged: bool  # Bit for bit.
    at_s: float


def _encode(value):
    if isinstance(value, float):
        return value.hex()
    if isinstance(value, dict):
        return {key: _encode(item) for key, item in value.items()}
    return [_encode(item) for item in value] if isinstance(value, list) else value


def _decode(fields):
    return float.fromhex(fields["float"]) if "float" in fields else SimpleNamespace(**fields)


class Puppet:
    """`send` starts a call and `receive` waits for its end. Float arguments must be floats."""

    def __init__(self, processes, *command):
        self.process = processes.start(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.label = f"{socket.gethostname()}, pid {self.process.pid}"
        self.busy = False
        self.failures = []  # What on_failure was given, as far as has been read.
        self.warnings = []
        self._waiting_for = ""
        self._tensors = []
        self._replies = []
        self._unread = b""

    def send(self, call, gradients=None, out=None, **arguments):
        """`gradients` and `out` map names to a Tensor, a View or a list of float32 values."""
        assert not self.busy, "the last call has not been received"
        self._tensors = []
        command = _encode(arguments) | {"call": call}
        if gradients is not None:
            named = {name: {"name": name, "values": self._view(g)} for name, g in gradients.items()}
            for name, buffer in (out or {}).items():
                named[name]["out"] = self._view(buffer)
            command["gradients"] = list(named.values())
            command["buffers"] = [tensor.to_bytes().hex() for tensor in self._tensors]
        self.process.popen.stdin.write(json.dumps(command).encode() + b"\n")
        self.process.popen.stdin.flush()
        self.busy = True
        return self

    def receive(self):
        self._read_until(lambda: self._replies, "a reply")
        self.busy = False
        line = self._replies.pop()
        after = [bytes.fromhex(data) for data in line.buffers]
        return Reply(
            value=getattr(line, "value", None),
            error=Error(**vars(line.error)) if hasattr(line, "error") else None,
            buffers=[tensor.read(data) for tensor, data in zip(self._tensors, after, strict=True)],
            unchanged=after == [tensor.to_bytes() for tensor in self._tensors],
            at_s=line.at_s,
        )

    def call(self, call, **arguments):
        return self.send(call, **arguments).receive()

    def wait_for_failure(self):
        self._read_until(lambda: self.failures, "on_failure")
        return self.failures[0]

    def wait_for_warning(self):
        self._read_until(lambda: self.warnings, "on_warning")
        return self.warnings[0]

    def wait_until_told(self, phrase):
        self._read_until(lambda: phrase in self._waiting_for, f"on_waiting to say {phrase!r}")

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def finish(self):
        """Lets it exit by itself if it can, which is what makes the leak checker run."""
        # Before it starts to exit: a SIGCONT cancels the stop that the leak checker waits for.
        if self.process.returncode is None:
            self.process.send_signal(signal.SIGKILL if self.busy else signal.SIGCONT)
        self.process.popen.stdin.close()

    def _view(self, buffer):
        buffer = Tensor(buffer) if isinstance(buffer, list) else buffer
        view = View(buffer, 0, len(buffer.values)) if isinstance(buffer, Tensor) else buffer
        if view.tensor not in self._tensors:
            self._tensors.append(view.tensor)
        index = self._tensors.index(view.tensor)
        place = {"buffer": index, "offset": view.offset, "size": view.size}
        return place | {"dtype": view.tensor.dtype}

    def _read_until(self, condition, what):
        pipe = self.process.popen.stdout
        deadline = time.monotonic() + TIMEOUT_S
        while not condition():
            ready = select.select([pipe], [], [], max(0, deadline - time.monotonic()))[0]
            assert ready, f"waited {TIMEOUT_S} s for {what} from {self.process}"
            data = os.read(pipe.fileno(), 1 << 20)
            assert data, f"the puppet ended before {what}: {self.process}"
            *lines, self._unread = (self._unread + data).split(b"\n")
            for line in (json.loads(text, object_hook=_decode) for text in lines):
                if hasattr(line, "failure"):
                    self.failures.append(Error(**vars(line.failure)))
                elif hasattr(line, "warning"):
                    self.warnings.append(line.warning)
                elif hasattr(line, "waiting_for"):
                    self._waiting_for = line.waiting_for
                else:
                    self._replies.append(line)


class Ranks(list):
    """Some puppets, which are sent their calls together."""

    def __getitem__(self, index):
        if isinstance(index, tuple):
            return Ranks(self[i] for i in index)
        found = super().__getitem__(index)
        return Ranks(found) if isinstance(index, slice) else found

    def send(self, call, each=None, **arguments):
        """`each` has one dictionary a puppet, of arguments that are its own."""
        for puppet, own in zip(self, each or [{}] * len(self), strict=True):
            puppet.send(**({"call": call} | arguments | own))
        return self

    def receive(self):
        return [puppet.receive() for puppet in self]

    def call(self, call, each=None, **arguments):
        return self.send(call, each, **arguments).receive()

    def declare(self, *shards_by_rank, **arguments):
        return self.call("declare", [{"shards": shards} for shards in shards_by_rank], **arguments)

    def step(self, call, *gradients_by_rank, **arguments):
        return self.call(call, [{"gradients": g} for g in gradients_by_rank], **arguments)

    def check_working(self, **arguments):
        """Runs a round whose answer shows a contribution that is missing or counted twice."""
        each = [{"values": [10.0**i]} for i in range(len(self))]
        total = same_value(self.call("all_reduce", each, **arguments))
        assert total == [float("1" * len(self))], total

    def check_rejoins(self, epoch=2):
        formed = same_value(self.call("rejoin"))
        assert formed == epoch, formed
        self.check_working()


def shard(name, shape, **fields):
    return {"name": name, "shape": shape} | fields


def same_value(replies):
    """The value that every rank got, to the bit."""
    assert not any(reply.error for reply in replies), [reply.error for reply in replies]
    assert len({repr(reply.value) for reply in replies}) == 1, replies
    return replies[0].value


def same_error(replies, kind, ranks, *phrases):
    """The error that every rank got, having written nothing."""
    error = replies[0].error
    assert error is not None, replies
    assert all(reply.error == error and reply.unchanged for reply in replies), replies
    assert (error.kind, error.ranks) == (kind, ranks), error
    for phrase in phrases:
        assert phrase in error.message, (phrase, error.message)
    return error


class Cluster:
    """A coordinator, and the puppets that use it. Keyword arguments are flags of `serve`."""

    def __init__(self, processes, build_dir, prepare=None, **flags):
        self._processes = processes
        self._gradcoord = build_dir / "bin" / "gradcoord"
        self._program = build_dir / "tests" / "bin" / "puppet"
        self._flags = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        self._names = (f"run{number}" for number in itertools.count(1))
        self._puppets = []
        self._spare = []
        self._coordinators = []
        self.address = "127.0.0.1:0"
        self.start_coordinator(prepare)

    def start_coordinator(self, prepare=None):
        self.coordinator = self.serve(self.address, prepare)
        self.address = self.coordinator.address

    def serve(self, listen="127.0.0.1:0", prepare=None):
        """One more coordinator with the same flags. Its process has an `address`."""
        command = [self._gradcoord, "serve", "--listen", listen, *self._flags]
        process = self._processes.start(*command, prepare=prepare)
        process.address = process.wait_for_output(r"listening on (\S+)\n").group(1)
        self._coordinators.append(process)
        return process

    def restart_coordinator(self):
        self.coordinator.kill()
        self.start_coordinator()

    def puppet(self, *wrapper):
        """`wrapper` is a command that executes the words after it."""
        if self._spare and not wrapper:
            return self._spare.pop()
        self._puppets.append(Puppet(self._processes, *wrapper, self._program))
        return self._puppets[-1]

    def claim(self, job, rank, world_size, **options):
        """A puppet that has been sent `connect`."""
        options = {"address": self.address, "rank": rank, "world_size": world_size} | options
        return self.puppet().send("connect", job=job, **options)

    def job(self, size, each=None, **options):
        """The ranks of a new job, once it has formed. Its name is their `job`."""
        name = next(self._names)
        each = each or [{}] * size
        ranks = Ranks(self.claim(name, rank, size, **options | each[rank]) for rank in range(size))
        ranks.job = name
        assert same_value(ranks.receive()) == 1
        for puppet in ranks:
            puppet.failures, puppet.warnings = [], []
        return ranks

    def status(self, job):
        process = self._processes.run(
            self._gradcoord, "status", "--address", self.address, "--json"
        )
        assert process.returncode == 0, process
        return next((j for j in json.loads(process.stdout)["jobs"] if j["name"] == job), None)

    def wait_for_state(self, job, state, ranks):
        """Returns once the coordinator has exactly these ranks in this state."""

        def reached():
            members = (self.status(job) or {}).get("members", [])
            return [member["rank"] for member in members if member["state"] == state] == ranks

        wait_for(reached, lambda: f"ranks {ranks} to be {state} in {self.status(job)}")

    def wait_for_round_age(self, job, group, ms):
        """Returns once the group has a round that has been open this long."""

        def reached():
            rounds = {g["name"]: g["open_round"] for g in self.status(job)["groups"]}
            age_ms = rounds[group]["age_ms"] if rounds[group] else 0
            time.sleep(max(0, min(ms - age_ms, 200)) / 1000)  # Each look starts a process.
            return age_ms >= ms

        wait_for(reached, lambda: f"an old round in {self.status(job)}")

    def recycle(self):
        """Offers idle puppets to the next test, since starting one takes longer than most tests."""
        self._spare = [p for p in self._puppets if not p.busy and p.process.returncode is None]

    def close(self):
        for coordinator in self._coordinators:
            coordinator.send_signal(signal.SIGCONT)
        for puppet in self._puppets:
            puppet.finish()
        for puppet in self._puppets:
            assert puppet.process.wait() in (0, -signal.SIGKILL), puppet.process
            puppet.process.popen.stdout.close()
        for coordinator in self._coordinators:
            if coordinator.returncode is None or coordinator is self.coordinator:
                coordinator.send_signal(signal.SIGTERM)
                assert coordinator.wait() in (0, -signal.SIGKILL), coordinator
