"""scripts/gpu-check passes no part that failed, hung or was skipped."""

import sys
import threading

import parts
import pytest

from processes import is_alive, wait_for


def run(tmp_path, *commands, seconds=60, **settings):
    return parts.run(parts.Part("part", seconds, commands, **settings), tmp_path, threading.Event())


def test_failing_command_ends_its_part(tmp_path):
    outcome = run(tmp_path, ["echo", "first"], ["false"], ["echo", "last"])
    assert (outcome.passed, outcome.output) == (False, "first\n")
    assert "cannot run" in run(tmp_path, [tmp_path / "missing"]).remark
    assert run(tmp_path, ["true"]).passed
    assert not run(tmp_path, ["true"], obstacle="no card").passed


def test_hung_part_is_ended_with_its_children_and_keeps_its_output(tmp_path, monkeypatch):
    monkeypatch.setattr(parts, "GRACE_S", 0.1)
    outcome = run(tmp_path, ["sh", "-c", "trap '' INT; sleep 600 & echo $!; wait"], seconds=1)
    assert not outcome.passed and "its limit" in outcome.remark
    wait_for(lambda: not is_alive(int(outcome.output)), "the child's end")


@pytest.mark.parametrize(
    ("bodies", "passes"),
    [
        (["pass", "pytest.skip('allowed')"], True),
        (["pass", "pytest.skip('it needs a GPU')"], False),
        (["pytest.skip('allowed')"], False),
    ],
)
def test_only_the_skips_that_were_allowed_pass(tmp_path, bodies, passes):
    file, report = tmp_path / "test_made.py", tmp_path / "report.xml"
    tests = (f"def test_{i}(): {body}\n" for i, body in enumerate(bodies))
    file.write_text("import pytest\n" + "".join(tests))
    command = [sys.executable, "-m", "pytest", file, f"--junit-xml={report}"]
    outcome = run(tmp_path, command, report=report, may_skip="allowed")
    assert outcome.passed == passes and "1 skipped" in outcome.remark
