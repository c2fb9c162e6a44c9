"""Every public call beside the plain way to do its work, at three sizes.

The rows are in this folder's tables and in bench/sweep.cc. Each runs in a process of its own kind,
which prints a line of JSON for each row.
"""

import json
import statistics
import sys
from typing import Any

from ..figures import Case, Cases
from ..programs import Failed, Program, Setup, Sizes, Stage
from . import coverage

TURNS = Sizes(full=9, quick=3, smoke=0)  # With none, only the small size's answers are checked.
TARGET = 1.5


def case_of(row: dict[str, Any]) -> Case:
    """`ours` and `plain` have each turn's seconds for the small, the usual and the tenfold size."""
    ours, plain, sizes = row["ours"], row["plain"], row["sizes"]
    case = Case(f"{row['calls']}, beside {row['peer']}")
    if not ours[0]:
        return case
    for size, above, below in zip(sizes, ours, plain, strict=True):
        target = TARGET if size == sizes[-1] else None
        case.add_ratio(f"{size:,} {row['unit']}", above, below, at_most=target)
    case.add("the last takes", "ms", [1e3 * each for each in ours[-1]])
    # Work that outgrows the caches takes the plain way over ten times as long too.
    due = max(10, statistics.median(plain[2]) / statistics.median(plain[1]))
    usual = [due * each for each in ours[1]]
    case.add_ratio("growth, over that of its work", ours[2], usual, at_most=TARGET)
    return case


def run(setup: Setup) -> Cases:
    turns, cases = setup.pick(TURNS), list[Case]()
    public, called = dict[str, str](), set[str]()
    with Stage(setup) as stage:
        _, address = stage.serve("gradcoord", 1)
        _, bare = stage.serve("bare", 1)
        python = [sys.executable, "-P", "-m", f"{__name__}.measure", address]
        for command in (
            [setup.program("gradcoord-bench-sweep"), address, bare, turns],
            [*python, turns, 1],
            [*python, turns, 2],
        ):
            with Program(*command) as program:
                while line := json.loads(program.line()):
                    if "called" in line:
                        public, called = line["public"], called | set(line["called"])
                    else:
                        cases.append(case_of(line))
                        yield cases[-1]
    if not turns and (problems := coverage.problems(public, called)):
        raise Failed(f"{'; '.join(problems)}. See bench/suite/sweep/coverage.py")
    missed = [case.title for case in cases if any(each.met is False for each in case.figures)]
    if turns:
        yield Case("\n  ".join([f"Of {len(cases)} rows, {len(missed)} missed a target", *missed]))
