"""The processes that a benchmark starts, and what they have used."""

import contextlib
import ctypes
import os
import pwd
import resource
import select
import signal
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Literal, Self, TypeVar

T = TypeVar("T")
Kind = Literal["gradcoord", "bare"]
PATIENCE_S = 600
SPARE_DESCRIPTORS = 100
LOOK_S = 0.004
IDLE_LOOKS = 4


class Failed(Exception):
    """A program gave a wrong answer, or none."""


@dataclass(frozen=True)
class Sizes(Generic[T]):
    full: T
    quick: T
    smoke: T


@dataclass(frozen=True)
class Setup:
    build: Path
    effort: Literal["full", "quick", "smoke"]

    def program(self, name: str) -> Path:
        return self.build / "bin" / name

    def pick(self, sizes: Sizes[T]) -> T:
        return {"full": sizes.full, "quick": sizes.quick, "smoke": sizes.smoke}[self.effort]


class Program:
    """It answers each line of its input with one of output. Its errors go to ours."""

    def __init__(self, *command: object) -> None:
        self.name = " ".join(map(str, command))
        # Unbuffered, so that select() sees every line that is unread.
        self._process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            process_group=0,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._process, contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def tell(self, command: str) -> None:
        assert self._process.stdin
        # If it has ended, the next read says so.
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(f"{command}\n".encode())

    def line(self) -> str:
        assert self._process.stdout
        if not select.select([self._process.stdout], [], [], PATIENCE_S)[0]:
            raise Failed(f"no answer in {PATIENCE_S} s from {self.name}")
        if line := self._process.stdout.readline():
            return line.decode()
        raise Failed(f"exit code {self._process.wait()} from {self.name}")

    def seconds(self) -> float:
        return float(self.line())

    def ask(self, command: str) -> float:
        return ask_all([self], command)

    def cpu_seconds(self) -> float:
        """Of all its threads, the kernel's work for them included."""
        clock = ctypes.c_int()
        if ctypes.CDLL(None).clock_getcpuclockid(self._process.pid, ctypes.byref(clock)):
            raise Failed(f"no CPU clock for {self.name}")
        return time.clock_gettime(clock.value)

    def resident_bytes(self, *, peak: bool = False) -> int:
        key = "VmHWM:" if peak else "VmRSS:"
        words = Path(f"/proc/{self._process.pid}/status").read_text().split()
        if key not in words:
            raise Failed(f"exit code {self._process.wait()} from {self.name}")
        return int(words[words.index(key) + 1]) * 1024

    def descriptors(self) -> int:
        return len(os.listdir(f"/proc/{self._process.pid}/fd"))

    def stop(self) -> None:
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)

    def resume(self) -> None:
        self._process.send_signal(signal.SIGCONT)

    def wait_until_idle(self) -> float:
        """Returns the time of the first of several looks in a row that found no thread running."""
        idle: list[float] = []
        while len(idle) < IDLE_LOOKS:
            time.sleep(LOOK_S)
            idle = [] if self._is_running() else [*idle, time.perf_counter()]
        return idle[0]

    def _is_running(self) -> bool:
        for task in Path(f"/proc/{self._process.pid}/task").iterdir():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                if (task / "stat").read_text().rpartition(") ")[2][0] == "R":
                    return True
        return False


def allow_connections(count: int) -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most < count + SPARE_DESCRIPTORS:
        raise Failed(f"it needs {count + SPARE_DESCRIPTORS} open files; `ulimit -Hn` allows {most}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def ask_all(programs: Sequence[Program], command: str) -> float:
    """Returns the seconds that the slowest reports."""
    for program in programs:
        program.tell(command)
    return max(program.seconds() for program in programs)


def output_of(
    command: list[object], home: Path | None = None, user: pwd.struct_passwd | None = None
) -> str:
    """`timeout` asks a program to end before it kills it, so a launcher can end its ranks."""
    words = ["timeout", "--foreground", "--kill-after=10", str(PATIENCE_S), *map(str, command)]
    done = subprocess.run(
        words,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        cwd=home,
        env=os.environ | {"HOME": str(home), "TMPDIR": str(home)} if home else None,
        user=user.pw_uid if user else None,
        group=user.pw_gid if user else None,
        extra_groups=[] if user else None,
    )
    if done.returncode:
        raise Failed(f"exit code {done.returncode} from {command[0]}: {done.stderr.strip()}")
    return done.stdout


class Stage(contextlib.ExitStack):
    """Starts programs, and at its end kills them, the last first."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self._setup = setup

    def start(self, name: str, *arguments: object) -> Program:
        return self.enter_context(Program(self._setup.program(name), *arguments))

    def serve(self, kind: Kind, world_size: int, *flags: str) -> tuple[Program, str]:
        """A server on a free port of loopback, and its address."""
        if kind == "bare":
            server = self.start("gradcoord-bench-bare-server", world_size, *flags)
        else:
            flags = ("--listen=127.0.0.1:0", "--log-level=off", *flags)
            server = self.start("gradcoord", "serve", *flags)
        return server, server.line().split()[-1]
