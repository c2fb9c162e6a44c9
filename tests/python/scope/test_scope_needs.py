"""A scope of the largest size. tests/worker/agreement_test.cc has graphs of other shapes."""

import pytest
import torch

from gradcoord.torch import Scope


def test_a_residual_stream_may_hold_the_most_collectives():
    leaf = torch.ones(1, dtype=torch.float64, requires_grad=True)
    with Scope() as scope:
        x = leaf
        for _ in range(4096):
            x = x + 0.001 * scope.gather(x, "sequence")
        scope.complete(x.sum()).backward()
    assert leaf.grad.item() == pytest.approx(1.001**4096)
