"""Whole training steps of distilgpt2, with a Stepper beside the stock recipe.

Every microbatch has as many tokens, so that the stock recipe's mean of means is right too, and the
two must train alike. A Stepper with its balance and replica checks off shows what those cost.
"""

import functools
import json
import math
import statistics
import sys
import tempfile
from collections.abc import Sequence

from . import training_host
from .figures import Case, Cases, take_turns
from .gpt2 import DISTILLED, fetch
from .programs import Failed, Program, Setup, Sizes, Stage

RANKS = 2
MICROBATCHES = 2
TOKENS = 64
RECIPES = ("gradcoord", "unchecked", "stock")
# The optimizer makes its state in the first step, and DDP sorts its buckets in the second. The
# first three check the balance of every parameter, and later ones take turns.
WARM_UP = 3
PERIOD = 8
TURNS = Sizes(full=5 * PERIOD, quick=PERIOD, smoke=1)
MAX_STEPS = WARM_UP + TURNS.full
# torch's norm is rounded at each addition.
TOLERANCES = {"loss": 1e-5, "norm": 1e-3}
# How far apart the weights may end, as a share of how far they moved.
MAX_APART = 1e-3
# Freed memory is used again, as under a caching allocator. Page faults would be most of the noise.
# glibc cannot be told to: its aligned blocks fragment the heap until no memory is left.
ALLOCATOR = ["LD_PRELOAD=libtcmalloc_minimal.so.4", "TCMALLOC_RELEASE_RATE=0"]

Answer = dict[str, float]


def ask(ranks: Sequence[Program], command: str) -> list[Answer]:
    for rank in ranks:
        rank.tell(command)
    return [json.loads(rank.line()) for rank in ranks]


def step(ranks: Sequence[Program], recipe: str) -> Answer:
    answers = ask(ranks, recipe)
    means = {key: statistics.fmean(answer[key] for answer in answers) for key in TOLERANCES}
    # The last rank to come to the clip is the one that waits for no other.
    clip = min(answer["clip_ms"] for answer in answers)
    return means | {"step_ms": max(answer["step_ms"] for answer in answers), "clip_ms": clip}


def check(ranks: Sequence[Program], steps: dict[str, list[Answer]]) -> None:
    for number, (ours, stock) in enumerate(zip(steps["gradcoord"], steps["stock"], strict=True)):
        for key, tolerance in TOLERANCES.items():
            if not math.isclose(ours[key], stock[key], rel_tol=tolerance):
                raise Failed(
                    f"step {number} has a {key} of {ours[key]}, but the stock one has {stock[key]}"
                )
    for answer in ask(ranks, "compare"):
        if not answer["apart"] < MAX_APART * answer["moved"]:
            raise Failed(f"the weights moved {answer['moved']}, and ended {answer['apart']} apart")


def whole_periods(times: list[float]) -> list[float]:
    """The steps of one period check different amounts."""
    return [sum(times[first : first + PERIOD]) for first in range(0, len(times), PERIOD)]


def train(setup: Setup, engine: str) -> Case:
    with Stage(setup) as stage:
        folder = stage.enter_context(tempfile.TemporaryDirectory())
        _, address = stage.serve("gradcoord", RANKS)
        program = ["env", *ALLOCATOR, sys.executable, "-m", f"{__package__}.training_rank"]
        command = [*program, engine, f"{folder}/store", address]
        ranks = [stage.enter_context(Program(*command, rank)) for rank in range(RANKS)]
        recipes = {name: functools.partial(step, ranks, name) for name in RECIPES}
        steps = take_turns(recipes, WARM_UP + setup.pick(TURNS))
        check(ranks, steps)
    case = Case(
        f"A training step of distilgpt2 under {engine}: {RANKS} ranks, each with {MICROBATCHES} "
        f"microbatches of {TOKENS} tokens"
    )
    times = {name: [each["step_ms"] for each in steps[name][WARM_UP:]] for name in steps}
    for name, samples in times.items():
        case.add(name, "ms", samples)
        case.add(f"{name}, of which the clip", "ms", [x["clip_ms"] for x in steps[name][WARM_UP:]])
    case.add_ratio("gradcoord / stock", times["gradcoord"], times["stock"], at_most=1)
    checked, unchecked = (whole_periods(times[name]) for name in ("gradcoord", "unchecked"))
    case.add_ratio("gradcoord / unchecked", checked, unchecked, at_most=1.02)
    return case


def run(setup: Setup) -> Cases:
    yield from training_host.run(setup)
    missing = fetch(DISTILLED)
    for engine in ("DDP", "FSDP2"):
        case = train(setup, engine)
        case.skipped += [missing] if missing else []
        yield case
