"""How ranks agree on the records that are needed, in scopes of any size."""

import random

import pytest
import torch

import gradcoord
from gradcoord.torch import Scope
from gradcoord.torch._scope import needs

from ranks import run_ranks


def test_a_residual_stream_may_hold_the_most_collectives():
    leaf = torch.ones(1, dtype=torch.float64, requires_grad=True)
    with Scope() as scope:
        x = leaf
        for _ in range(4096):
            x = x + 0.001 * scope.gather(x, "sequence")
        scope.complete(x.sum()).backward()
    assert leaf.grad.item() == pytest.approx(1.001**4096)


def graphs(seed, count):
    """For each of two ranks, each record's inputs and then the loss's, as lists."""
    draw = random.Random(seed)
    return [
        [draw.sample(range(i), min(i, draw.choice([0, 0, 1, 4]))) for i in range(count + 1)]
        for _ in range(2)
    ]


def agree_on_graphs(rank, most_inputs):
    needs._MOST_INPUTS, job = most_inputs, gradcoord.torch.default_job()
    for seed in range(20):
        both = graphs(seed, 40)
        wanted = {record for each in both for record in each[40]}
        for record in reversed(range(40)):
            if record in wanted:
                wanted.update(*(each[record] for each in both))
        *inputs, used = (sum(1 << record for record in each) for each in both[rank])
        found = needs.agree(job, [("gather", "data")] * 40, inputs, used, "")
        assert found == [record in wanted for record in range(40)]


@pytest.mark.parametrize("most_inputs", [40, 1 << 19])
def test_needs_spread_between_ranks_also_when_lists_are_cut_short(most_inputs):
    run_ranks(agree_on_graphs, 2, most_inputs)


def test_the_densest_scope_fits_a_message():
    """Each of the second half reads most of the first, and none of that is needed."""
    inputs = [0] * 2048 + [(1 << 2048) - 1 - (1 << i) for i in range(256)] * 8
    job = gradcoord.torch.default_job()
    assert not any(needs.agree(job, [("gather", "r" * 100)] * 4096, inputs, 0, ""))
