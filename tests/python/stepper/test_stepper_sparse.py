"""A sparse gradient stays sparse and is never made dense, however it is summed."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as Ddp

from gradcoord import ReplicaError
from gradcoord.torch import Stepper

from ranks import run_ranks

ROWS = [[900, 3, 900], [3, 17], []]


def table(dtype=torch.float32):
    return nn.Embedding.from_pretrained(torch.ones(1000, 2, dtype=dtype), freeze=False, sparse=True)


def refuse(*_):
    raise AssertionError("it was made dense")


def queue(stepper):
    return stepper.finish_async().result()


def summed(rank, folder):
    torch.Tensor.to_dense = refuse
    found = {}
    for way, finish in itertools.product(("ddp", "summed", "bfloat16"), (Stepper.finish, queue)):
        model = table(torch.bfloat16 if way == "bfloat16" else torch.float32)
        wrapped = Ddp(model) if way == "ddp" else model
        stepper = Stepper(wrapped, 1.5, epsilon=0, summed=["*"] * (way != "ddp"))
        for row in stepper.window(ROWS[rank]):
            stepper.backward(wrapped(torch.tensor([row]))[:, 0].sum(), 0.2)
        stepper.save(folder / f"{way}.{rank}")
        stepper.restore(folder / f"{way}.{rank}")
        norm, gradient = finish(stepper).norm, model.weight.grad.coalesce()
        found[way, finish.__name__] = norm, gradient.indices().tolist(), gradient.values().tolist()

    # Copies that nothing sums have the same values, in other rows.
    stepper = Stepper(model := table(), loss_replicas=1)
    stepper.backward(model(torch.tensor([int(rank == 2)])).sum(), 1)
    with pytest.raises(ReplicaError) as caught:
        stepper.finish()
    return found, caught.value.ranks


def test_ranks_sum_save_clip_and_compare_only_the_rows_that_were_used(tmp_path):
    for found, odd in run_ranks(summed, 3, tmp_path):
        assert list(odd) == [2] and len(found) == 6
        for norm, rows, values in found.values():
            assert norm == pytest.approx(3)
            assert (rows, values) == ([[3, 17, 900]], [[1, 0], [0.5, 0], [1, 0]])


@pytest.mark.parametrize("dimensions", [1, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_a_gradient_that_the_caller_made_sparse_keeps_its_balance(dtype, dimensions):
    model = nn.ParameterList([torch.ones(50, 3, dtype=dtype)])
    stepper = Stepper(model, None)
    stepper.backward(model[0][[7, 40], 1].real.square().sum(), 2)
    expected = model[0].grad / 2
    model[0].grad = model[0].grad.to_sparse(dimensions)
    assert stepper.finish().norm == 2**0.5
    assert model[0].grad.is_sparse and model[0].grad.to_dense().equal(expected)
