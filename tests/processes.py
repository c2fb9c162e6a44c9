"""Starts real processes for a test, and makes sure that none outlives it."""

import contextlib
import ctypes
import os
import re
import signal
import subprocess
import threading
import time
from pathlib import Path

# Only a failing test waits this long. It leaves room for sanitizers on a busy machine.
TIMEOUT_S = 60

_SANITIZER_REPORT = re.compile(
    r"(ERROR|WARNING|SUMMARY): \w+Sanitizer|:\d+:\d+: runtime error: |Sanitizer has encountered"
)
_PR_SET_PDEATHSIG = 1
_LIBC = ctypes.CDLL(None)


def wait_for(condition, what="the condition", timeout=TIMEOUT_S):
    """Returns the first true value of `condition()`. `what` is text, or a function giving text."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout} s for {what() if callable(what) else what}")
        time.sleep(0.01)
    return value


def process_state(pid):
    """The kernel's letter for a process (T stopped, Z zombie), or None if there is none."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return None


def is_alive(pid):
    return process_state(pid) not in (None, "Z", "X")


def freeze(pid):
    """Stops a process, and waits. Its threads run on until one is scheduled to take the signal."""

    def stopped():
        threads = [int(path.name) for path in Path(f"/proc/{pid}/task").iterdir()]
        return all(process_state(thread) in (None, "T", "Z", "X") for thread in threads)

    os.kill(pid, signal.SIGSTOP)
    wait_for(stopped, f"process {pid} to stop")


class Process:
    """A child in a process group of its own. Its output goes to files, so it never blocks."""

    def __init__(self, command, folder, env, prepare=None, **popen):
        self.command = [word if isinstance(word, bytes) else str(word) for word in command]
        self._stdout, self._stderr = folder / "stdout", folder / "stderr"
        # The kernel sends the death signal when the starting thread ends, not its process.
        die_with_parent = threading.current_thread() is threading.main_thread()

        def in_child():
            # A shell starts background jobs with some signals ignored, and children inherit that.
            for name in ("SIGINT", "SIGQUIT", "SIGHUP", "SIGTSTP", "SIGTTIN", "SIGTTOU"):
                signal.signal(getattr(signal, name), signal.SIG_DFL)
            if die_with_parent:
                _LIBC.prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
            if prepare:
                prepare()

        with self._stdout.open("wb") as stdout, self._stderr.open("wb") as stderr:
            options = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr} | popen
            if not options.get("start_new_session"):
                options["process_group"] = 0
            self.popen = subprocess.Popen(self.command, env=env, preexec_fn=in_child, **options)
        self.pid = self.popen.pid

    @property
    def stdout(self):
        """All that it has written so far."""
        return self._stdout.read_bytes().decode(errors="backslashreplace")

    @property
    def stderr(self):
        return self._stderr.read_bytes().decode(errors="backslashreplace")

    @property
    def returncode(self):
        """None while it runs; minus the signal's number if one ended it."""
        return self.popen.poll()

    def send_signal(self, number):
        """After SIGSTOP, returns once the process has stopped."""
        if number == signal.SIGSTOP and self.returncode is None:
            freeze(self.pid)
        else:
            self.popen.send_signal(number)

    def wait(self, timeout=TIMEOUT_S):
        """Returns the exit code."""
        wait_for(lambda: self.returncode is not None, lambda: f"the exit of {self}", timeout)
        return self.returncode

    def wait_for_output(self, pattern, timeout=TIMEOUT_S):
        """Returns the first match in either stream. Fails at once if the process ends without."""

        def search():
            ended = self.returncode is not None
            match = re.search(pattern, self.stdout) or re.search(pattern, self.stderr)
            assert match or not ended, f"no {pattern!r} from {self}"
            return match

        return wait_for(search, lambda: f"{pattern!r} from {self}", timeout)

    def kill(self):
        # Once it is reaped its id may be another process's.
        if self.popen.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self.popen.kill()
            self.popen.wait()

    def __repr__(self):
        return (
            f"{self.command} (pid {self.pid}, exit code {self.returncode})\n"
            f"--- stdout\n{self.stdout[-4000:]}\n--- stderr\n{self.stderr[-4000:]}"
        )


class Processes:
    """All the processes of one test. Closing kills what is left and fails on a sanitizer report."""

    def __init__(self, folder, env):
        self._folder = folder
        self._started = []
        self.env = dict(env)
        # A report in a file is seen even when it comes from a grandchild whose output is not.
        for tool in ("ASAN", "UBSAN", "LSAN", "TSAN"):
            name = f"{tool}_OPTIONS"
            own = f"log_path='{folder}/sanitizer':print_stacktrace=1"
            self.env[name] = f"{env[name]}:{own}" if name in env else own

    def start(self, *command, env=None, prepare=None, **popen):
        """`env` adds variables (None removes one), `prepare` runs in the child, and the rest goes
        to Popen."""
        merged = {k: str(v) for k, v in (self.env | (env or {})).items() if v is not None}
        folder = self._folder / str(len(self._started))
        folder.mkdir(exist_ok=True)
        self._started.append(Process(command, folder, merged, prepare, **popen))
        return self._started[-1]

    def run(self, *command, timeout=TIMEOUT_S, **options):
        """Starts a process and returns it once it has ended."""
        process = self.start(*command, **options)
        process.wait(timeout)
        return process

    def close(self):
        for process in reversed(self._started):
            process.kill()
        texts = [path.read_text(errors="replace") for path in self._folder.glob("sanitizer.*")]
        # GCC's UBSan ignores log_path when it is linked beside ASan.
        texts += [text for p in self._started for text in (p.stdout, p.stderr)]
        reports = [text[-8000:] for text in texts if _SANITIZER_REPORT.search(text)]
        assert not reports, "a sanitizer reported:\n" + "\n".join(reports)
