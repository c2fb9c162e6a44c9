"""Every case of tests/data/steps.json, with one process for each rank."""

import json
import math
from pathlib import Path

import pytest

from puppets import Tensor, same_error, same_value

pytest_plugins = ["puppet_fixtures"]

CASES = json.loads((Path(__file__).parents[2] / "data" / "steps.json").read_text())

# The cases give only an error's kind. These are the ranks at fault, and what the message must say.
BLAME = {
    "a negative weight fails on every rank": ([1], "weight is -1"),
    "two copies declared as one": ([0, 1], "replicas=1 but 2 complete copies"),
    "a shard that nobody holds": ([0, 1], "nobody holds shard 1"),
    "copies of the wrong sizes with the right total": ([2], "4 elements"),
    "a shard index out of range": ([2], "shard_rank=5"),
    "a gradient for a frozen parameter": ([1], '"b", which is declared frozen'),
    "one copy was clipped and the other was not": ([0, 1], 'copies of partition "n" differ'),
    "one name bound twice on one rank": ([0], '"w" is declared twice'),
}

# Bits after the point, and the exponent of the smallest normal number.
FORMATS = {
    "float16": (10, -14),
    "bfloat16": (7, -126),
    "float32": (23, -126),
    "float64": (52, -1022),
}


def is_close(actual, expected, dtype="float64"):
    """Within 2 ulp of the type. Zero and infinity must be exact."""
    if expected == 0 or math.isinf(expected):
        return actual == expected
    bits, lowest = FORMATS[dtype]
    ulp = math.ldexp(1, max(math.frexp(expected)[1] - 1, lowest) - bits)
    return abs(actual - expected) <= 2 * ulp


def cases_with(key, value=None):
    chosen = [c for c in CASES if key in c["expect"] and value in (None, c["expect"][key])]
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case["name"])


def run(ranks, case):
    """The replies to the step, or to the declaration if that fails."""
    layouts = [
        [{key: shard[key] for key in shard if key != "values"} for shard in rank["shards"]]
        for rank in case["ranks"]
    ]
    declared = ranks.declare(*layouts)
    if any(reply.error for reply in declared):
        return declared
    each = [
        {key: rank[key] for key in rank if key != "shards"}
        | {
            "gradients": {
                shard["name"]: Tensor([float(value) for value in shard["values"]], case["dtype"])
                for shard in rank["shards"]
                if shard["values"] is not None
            }
        }
        for rank in case["ranks"]
    ]
    settings = ("max_norm", "epsilon", "loss_scale", "loss_replicas")
    call = "finish_step" if "weight" in case["ranks"][0] else "clip"
    return ranks.call(call, each, **{key: case[key] for key in settings if key in case})


@cases_with("finite", True)
def test_step_gives_every_rank_the_right_values(cluster, case):
    expect = case["expect"]
    replies = run(cluster.job(len(case["ranks"])), case)

    result = same_value(replies)
    assert (result.finite, result.nonfinite_ranks, result.warning) == (True, [], "")
    assert (result.clipped, result.maximum) == (expect["clipped"], expect["maximum"])
    assert result.weight == expect.get("weight", 0)
    assert is_close(result.norm, float(expect["norm"]))
    assert is_close(result.loss, expect.get("loss", 0))
    for reply, gradients in zip(replies, expect["gradients"], strict=True):
        present = [gradient for gradient in gradients if gradient is not None]
        for after, wanted in zip(reply.buffers, present, strict=True):
            for actual, expected in zip(after, wanted, strict=True):
                assert is_close(actual, expected, case["dtype"]), (after, wanted)


@cases_with("finite", False)
def test_step_with_a_nonfinite_gradient_names_its_rank_and_writes_nothing(cluster, case):
    replies = run(cluster.job(len(case["ranks"])), case)

    result = same_value(replies)
    assert (result.finite, result.clipped) == (False, False)
    assert result.nonfinite_ranks == case["expect"]["nonfinite_ranks"]
    assert not math.isfinite(result.norm)
    assert all(reply.unchanged for reply in replies)


@cases_with("error")
def test_mistake_gives_every_rank_one_error_and_the_job_carries_on(cluster, case):
    ranks = cluster.job(len(case["ranks"]))
    at_fault, phrase = BLAME[case["name"]]

    same_error(run(ranks, case), case["expect"]["error"], at_fault, phrase)
    ranks.check_working()
