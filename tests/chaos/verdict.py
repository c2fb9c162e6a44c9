"""Compares a disturbed job's log with undisturbed runs."""

from deployment import Violation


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
