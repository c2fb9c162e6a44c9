"""Compares a disturbed job's log with undisturbed runs."""

import json
import random

from deployment import Violation

TOLERANCE = 1e-4


def write_text(path):
    """Too much to learn by heart, so that every update matters to the end."""
    draw = random.Random(1).random  # The one method whose sequence Python keeps stable.

    def pick(choices):
        return choices[int(draw() ** 2 * len(choices))]

    syllables = [c + v for c in "tnsrldmkpbgvfzh" for v in ("e", "a", "o", "i", "u", "an", "er")]
    words = ["".join(pick(syllables) for _ in range(1 + int(draw() * 3))) for _ in range(3000)]
    lines = (" ".join(pick(words) for _ in range(2 + int(draw() * 6))) for _ in range(20000))
    path.write_text(".\n".join(lines))


def train_undisturbed(processes, bin_dir, log, world_size, steps, flags):
    worker = (bin_dir / "gradcoord-worker", *flags, "--steps", steps, "--log", log)
    launcher = (bin_dir / "gradcoord", "run", "-n", world_size, "--")
    run = processes.run(*launcher, *worker, timeout=60 + steps / 10)
    if run.returncode != 0:
        raise Violation(f"an undisturbed run failed: {run}")
    return [json.loads(line) for line in log.read_text().splitlines()]


def worst_error(records, reference):
    """The largest relative difference of any line's loss, and its step."""
    return max(
        (abs(record["loss"] / reference[record["step"] - 1]["loss"] - 1), record["step"])
        for record in records
    )


def check(name, records, reference, tolerance):
    """Every line counts, also one that a later epoch repeats. Returns the worst error."""
    steps = {record["step"] for record in records}
    if missing := sorted(set(range(1, max(steps) + 1)) - steps):
        raise Violation(f"the log of {name} lacks the steps {missing[:10]}")
    taken = {}
    for record in records:
        if taken.setdefault((record["epoch"], record["step"]), record) != record:
            raise Violation(f"an epoch of {name} took a step twice: {record}")
        if record["skipped"] or record["weight"] != reference[record["step"] - 1]["weight"]:
            raise Violation(f"{name} skipped a step, or took it on other data: {record}")
    error, step = worst_error(records, reference)
    if error > tolerance:
        raise Violation(f"at step {step} the loss of {name} is off by {error:.1e} of itself")
    return error
