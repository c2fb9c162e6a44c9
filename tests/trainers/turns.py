"""Times a stock and an adapted step in turns, so that a machine's drift falls on both alike."""

import ctypes
import gc
import itertools
import operator
import os
import statistics
import time

import greenlet
import torch

WARM_UP = 5  # A Stepper's first steps make checks that later ones do not.


def parse(parser, **more):
    """Adds the numbers of turns and `more` to a script's arguments, and readies the process."""
    usual = more | {  # On CPUs, and on a GPU.
        "pairs": (6, 2, "of a stock and an adapted trainer"),
        "turns": (10, 4, "of each side of a pair"),
        "steps": (1, 8, "in a turn"),
    }
    for name, (*_, meaning) in usual.items():
        parser.add_argument(f"--{name}", type=int, help=meaning)
    size = parser.parse_args()
    size.on_gpu = size.device == "cuda"
    for name, values in usual.items():
        vars(size)[name] = vars(size)[name] or values[size.on_gpu]
    if size.on_gpu and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    if not size.on_gpu:
        _steady()
    return size


def _steady():
    """Or two stock trainers would differ by several per cent, through their heaps and cores."""
    for option, value in ((-8, 1), (-4, 0), (-1, -1)):  # M_ARENA_MAX, M_MMAP_MAX, M_TRIM_THRESHOLD.
        ctypes.CDLL(None).mallopt(option, value)
    cores, rank = sorted(os.sched_getaffinity(0)), int(os.environ.get("LOCAL_RANK", "0"))
    os.sched_setaffinity(0, cores[rank :: int(os.environ.get("LOCAL_WORLD_SIZE", "1"))] or cores)


class Paused:
    """Makes a step of a trainer that keeps its loop to itself, by running that as a coroutine.

    `train` gets a function to call before each step, which returns False when the loop is to end.
    On a thread, each trainer would have an OpenMP team of its own, and gradcoord could use neither.
    """

    def __init__(self, train):
        self._loop = greenlet.greenlet(train)
        self._loop.switch(greenlet.getcurrent().switch)

    def __call__(self):
        self._loop.switch(True)
        assert not self._loop.dead, "the training has ended"

    def close(self):
        while not self._loop.dead:
            self._loop.switch(False)


def steps_needed(size):
    return WARM_UP + size.turns * size.steps + 2


def _seconds(step, count, on_gpu):
    """Of one step, among several that the host may queue ahead."""
    wait = torch.cuda.synchronize if on_gpu else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(count):
        step()
    wait()
    return (time.perf_counter() - start) / count


def _time_pair(make, order, size):
    """Returns the seconds of each turn, by whether the step is the adapted one."""
    gc.collect()  # The last pair, which would otherwise be freed during a turn.
    steps, times = {adapted: make(adapted) for adapted in order}, {False: [], True: []}
    for step in steps.values():
        _seconds(step, WARM_UP, size.on_gpu)
    for turn in range(size.turns):
        for adapted in order[:: -1 if turn % 2 else 1]:
            times[adapted].append(_seconds(steps[adapted], size.steps, size.on_gpu))
    for step in reversed(steps.values()):  # Each puts back the signal handlers that it found.
        if isinstance(step, Paused):
            step.close()
    return times


def compare(label, make, size):
    """`make(adapted)` returns a step. Two like ones keep a difference, hence several pairs."""
    orders = itertools.islice(itertools.cycle([(False, True), (True, False)]), size.pairs)
    pairs = [_time_pair(make, order, size) for order in orders]
    ratios = [statistics.median(map(operator.truediv, each[True], each[False])) for each in pairs]
    stock = statistics.median(seconds for each in pairs for seconds in each[False])
    spread = f"{min(ratios):.3f} to {max(ratios):.3f} in {size.pairs} pairs"
    report(label, f"stock {1000 * stock:.1f} ms, ratio {statistics.mean(ratios):.3f} ({spread})")


def report(label, text):
    if os.environ.get("RANK", "0") == "0":
        print(f"{label:26} {text}", flush=True)
