"""Times a stock and an adapted step in turns, so that a machine's drift falls on both alike."""

import os
import statistics
import threading
import time

import torch

WARM_UP = 5  # A Stepper's first steps make checks that later ones do not.


class Paused:
    """Makes a step of a trainer that keeps its loop to itself, by running that on a thread.

    `train` gets a function to call before each step, which returns False when the loop is to end.
    """

    def __init__(self, train):
        self._turn, self._done = threading.Semaphore(0), threading.Semaphore(0)
        self._goes_on = True
        self._thread = threading.Thread(target=train, args=(self._pause,), daemon=True)
        self._thread.start()
        self._wait()

    def __call__(self):
        self._turn.release()
        self._wait()

    def close(self):
        self._goes_on = False
        self._turn.release()
        self._thread.join()

    def _pause(self):
        if self._goes_on:
            self._done.release()
            self._turn.acquire()
        return self._goes_on

    def _wait(self):
        while not self._done.acquire(timeout=1):
            assert self._thread.is_alive(), "the training has ended"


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


def compare(label, steps, size):
    """`steps` are the stock and the adapted one. `size` has `turns`, `steps` and `on_gpu`."""
    for step in steps:
        _seconds(step, WARM_UP, size.on_gpu)
    times = [], []
    for turn in range(size.turns):
        for side in (0, 1) if turn % 2 else (1, 0):
            times[side].append(_seconds(steps[side], size.steps, size.on_gpu))
    for step in steps:
        if isinstance(step, Paused):
            step.close()
    low, ratio, high = statistics.quantiles([b / a for a, b in zip(*times, strict=True)])
    stock, adapted = (1000 * statistics.median(each) for each in times)
    report(
        label,
        f"stock {stock:.1f} ms, adapted {adapted:.1f} ms, "
        f"ratio {ratio:.3f} (quartiles {low:.3f} to {high:.3f})",
    )


def report(label, text):
    if os.environ.get("RANK", "0") == "0":
        print(f"{label:26} {text}", flush=True)
