"""Runs one part of scripts/gpu-check within its time limit, and says how it went."""

import contextlib
import os
import re
import signal
import subprocess
import time
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

GRACE_S = 2  # For pytest to end what it started, and to name the test that hung.


@dataclass
class Part:
    name: str
    seconds: float
    commands: list[list]  # One after another, until one fails.
    env: dict = field(default_factory=dict)
    alone: bool = False  # It measures time, so nothing runs beside it.
    obstacle: str | None = None  # Why it cannot run, which is a failure.
    report: Path | None = None  # Where its pytest writes JUnit XML.
    may_skip: str = "could not import 'cupy'"  # A test that is skipped otherwise has failed.


@dataclass
class Outcome:
    name: str
    passed: bool
    remark: str
    seconds: float = 0
    output: str = ""


def end(process):
    with contextlib.suppress(ProcessLookupError):
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGINT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_S)
        os.killpg(process.pid, signal.SIGKILL)
    # One that is stuck in the driver may outlast even that.
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_S)


def execute(part, log, stopping):
    """Returns what went wrong, if anything did."""
    deadline = time.monotonic() + part.seconds
    for command in part.commands:
        try:
            process = subprocess.Popen(
                command,
                env=os.environ | part.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        except OSError as error:
            return f"cannot run {command[0]}: {error.strerror}"
        try:
            while process.poll() is None:
                if time.monotonic() > deadline:
                    return f"stopped at its limit of {part.seconds:g} s"
                if stopping.wait(0.05):
                    return "interrupted"
        finally:
            end(process)
        if process.returncode != 0:
            return f"{Path(command[0]).name} ended with code {process.returncode}"
    return None


def read_report(part):
    """Whether the tests count as passed, and their numbers."""
    cases = list(ElementTree.parse(part.report).iter("testcase"))
    failed = [case for case in cases if {"failure", "error"} & {child.tag for child in case}]
    skips = [skip.get("message", "") for case in cases for skip in case.iter("skipped")]
    passed = len(cases) - len(failed) - len(skips)
    remark = f"{passed} passed, {len(failed)} failed, {len(skips)} skipped"
    unwanted = [reason for reason in skips if not re.search(part.may_skip, reason)]
    facts = [
        f"{fact.get('name')} {fact.get('value')}" for c in cases for fact in c.iter("property")
    ]
    return passed > 0 and not failed and not unwanted, "; ".join([remark, *unwanted[:1], *facts])


def run(part, folder, stopping):
    """Its output goes to a file in `folder`. `stopping` is an event that ends it early."""
    if part.obstacle or stopping.is_set():
        return Outcome(part.name, False, f"not run: {part.obstacle or 'interrupted'}")
    start, path = time.monotonic(), folder / f"{part.name}.log"
    with path.open("w") as log:
        problem = execute(part, log, stopping)
    passed, counts = True, None
    if part.report:
        try:
            passed, counts = read_report(part)
        except (OSError, ElementTree.ParseError):
            passed, counts = False, "pytest wrote no report"
    remark = "; ".join(filter(None, [problem, counts]))
    output = path.read_text(errors="replace")
    return Outcome(part.name, passed and not problem, remark, time.monotonic() - start, output)
