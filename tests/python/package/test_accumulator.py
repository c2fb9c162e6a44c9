"""Windows of microbatches, alone and bound to a layout."""

import gc

import numpy as np
import pytest
import torch

import gradcoord
from gradcoord import Accumulator, Shard


def test_window_gives_the_whole_batchs_step_and_counts_it():
    accumulator = Accumulator({"w": 2, "unused": 1}, steps=2, max_norm=1.0, epsilon=0)
    first = {"w": np.array([12, 0], np.float16), "unused": None}
    assert accumulator.step(first, loss_sum=4.0, weight=1.0) is None
    assert accumulator.microbatches == 1
    result = accumulator.step(first | {"w": np.array([0.0, 16.0])}, loss_sum=6.0, weight=3.0)

    assert (result.loss, result.norm, result.microbatches) == (2.5, 5.0, 2)
    assert result.gradients["unused"] is None
    assert result.gradients["w"].dtype == np.float32
    assert result.gradients["w"] == pytest.approx([0.6, 0.8])
    assert accumulator.flush() is None
    assert accumulator.stats == gradcoord.AccumulatorStats(1, 2, 1, 5.0, 5.0)


@pytest.mark.parametrize(("normalize", "wanted"), [("weight", 1), ("steps", 3), ("none", 6)])
def test_partial_window_comes_back_as_torch_tensors_of_the_given_shape(normalize, wanted):
    accumulator = Accumulator({"w": 6}, normalize=normalize, max_norm=None, dtype=torch.float64)
    for _ in range(2):
        accumulator.step({"w": torch.full((2, 3), 3, dtype=torch.bfloat16)}, 1.0, 3.0)
    gradient = accumulator.flush().gradients["w"]
    assert torch.equal(gradient, torch.full((2, 3), wanted, dtype=torch.float64))


def test_gradients_keep_the_accumulators_memory_alive():
    size = 1 << 22  # Large enough that freeing it would unmap it.
    result = Accumulator({"w": size}, steps=1, max_norm=None).step({"w": np.ones(size)}, 1, 1)
    gc.collect()
    assert result.gradients["w"].sum() == size


@pytest.mark.parametrize(
    ("gradients", "weight", "fact"),
    [
        ({"w": np.ones(3)}, 1, '"w" has 3 elements; expected 4'),
        ({}, 1, "expected 1 tensor and got 0"),
        ({"w": np.ones((2, 2)).T}, 1, "not contiguous"),
        ({"w": torch.ones(4)._neg_view()}, 1, "resolve_neg"),
        ({"w": np.ones(4)}, -1, "weight is -1"),
        ({"w": np.ones(4)}, None, "give both loss_sum and weight"),
        ({"w": np.ones(4)}, "x", "weight is 'x'"),
    ],
)
def test_refused_microbatch_adds_nothing(gradients, weight, fact):
    accumulator = Accumulator({"w": 4}, max_norm=None)
    accumulator.step({"w": np.ones(4)}, 1, 1)
    with pytest.raises(gradcoord.ArgumentError, match=fact):
        accumulator.step(gradients, 1, weight)
    result = accumulator.flush()
    assert (result.gradients["w"].tolist(), result.weight) == ([1] * 4, 1)


@pytest.mark.parametrize(
    ("options", "fact"),
    [
        ({"tensors": ["w"]}, "dict of element counts"),
        ({"tensors": {"w": -1}}, '"w"'),
        ({"tensors": {"w": 2**60}}, "memory|elements"),
        ({"steps": 0}, "steps is 0"),
        ({"normalize": "mean"}, '"weight", "steps" or "none"'),
        ({"dtype": np.float16}, "float32 or float64"),
        ({"reduce": print}, "needs a layout"),
    ],
)
def test_bad_options_are_refused(options, fact):
    with pytest.raises(gradcoord.ArgumentError, match=fact):
        Accumulator(**{"tensors": {"w": 1}} | options)


def test_bad_thread_count_in_the_environment_is_refused(monkeypatch):
    monkeypatch.setenv("GRADCOORD_THREADS", "0")
    with pytest.raises(gradcoord.ArgumentError, match='GRADCOORD_THREADS is "0"; it must be from'):
        Accumulator({"w": 1})


def test_backward_sum_scales_once_skips_weight_zero_and_passes_on_an_exception():
    accumulator = Accumulator({"w": 1}, steps=2, max_norm=None, loss_scale=8)

    def backward(seed):
        return {"w": np.array([6 * seed])}

    with pytest.raises(ZeroDivisionError):
        accumulator.backward_sum(1, 1, lambda seed: 1 / 0)
    with pytest.raises(gradcoord.ArgumentError, match="already in a call"):
        accumulator.backward_sum(1, 1, lambda seed: accumulator.reset())
    skipped = accumulator.backward_sum(0, 0, pytest.fail)
    assert (skipped.ran, skipped.mean, skipped.window) == (False, None, None)
    last = accumulator.backward_sum(torch.tensor(3.0), 2, backward)
    assert (last.ran, last.mean, last.window.gradients["w"][0]) == (True, 1.5, 3)


def test_saved_window_goes_on_in_another_accumulator(tmp_path):
    first, second = (Accumulator({"w": 1}, steps=2, max_norm=None) for _ in range(2))
    first.step({"w": np.array([2.0])}, 1, 1)
    first.save(tmp_path / "window")
    with pytest.raises(gradcoord.ArgumentError, match="window"):
        Accumulator({"w": 2}).restore(tmp_path / "window")
    second.restore(str(tmp_path / "window"))
    assert second.step({"w": np.array([6.0])}, 1, 1).gradients["w"][0] == 4


def test_unreduced_windows_of_two_saves_are_never_mixed(cluster, tmp_path):
    def make(job):
        layout = job.declare([Shard("w", [4], job.rank, 2)])
        return Accumulator(layout, steps=4, reduce=lambda *_: None, balance_check="off")

    def crash_between_saves(job):
        accumulator = make(job)
        for microbatch in range(2):
            accumulator.step({"w": np.ones(2, "f")}, 1, 1)
            if microbatch == 0 or job.rank == 0:
                accumulator.save(tmp_path / str(job.rank))

    def restore(job):
        accumulator = make(job)
        accumulator.restore(tmp_path / str(job.rank))
        return accumulator.microbatches

    cluster(2, crash_between_saves)
    assert cluster(2, restore) == [1, 1]


def test_bound_window_totals_over_ranks_and_a_refusal_reaches_all(cluster):
    def body(job):
        layout = job.declare([Shard("w", [2], job.rank, 2), Shard("ice", [1], 0, 1, 2, None, True)])
        accumulator = Accumulator(layout, steps=1, max_norm=None)
        gradients = {"w": np.array([[12.0, 16.0][job.rank]])}
        with pytest.raises(gradcoord.ArgumentError, match="weight is 'x'") as caught:
            accumulator.step(gradients, 1, "x" if job.rank else 1)
        assert caught.value.ranks == [1]
        accumulator.reset()
        return accumulator.step(gradients, 5, 1 + 2 * job.rank).norm

    assert cluster(2, body) == [5, 5]


@pytest.mark.parametrize("sync_on_last", [True, False])
def test_reduce_sums_whole_gradients_into_shards(cluster, sync_on_last):
    def body(job):
        calls = []

        def reduce(local, shards):
            calls.append(None)
            shards["w"][:] = job.all_reduce(local["whole"])[job.rank]

        layout = job.declare([Shard("w", [2], job.rank, 2)])
        accumulator = Accumulator(
            layout, 2, max_norm=None, reduce=reduce, inputs={"whole": 2}, sync_on_last=sync_on_last
        )
        for _ in range(2):
            result = accumulator.step({"whole": np.array([3.0, 4.0])}, 1, 1)
        return result.norm, result.gradients["w"].tolist(), len(calls)

    calls = 1 if sync_on_last else 2
    assert cluster(2, body) == [(5, [3], calls), (5, [4], calls)]


def test_reduce_that_raises_fails_every_rank_and_keeps_its_cause(cluster):
    def body(job):
        def reduce(local, shards):
            if job.rank == 1:
                raise OSError("link down")

        accumulator = Accumulator(job.declare([]), steps=1, reduce=reduce)
        with pytest.raises(gradcoord.ArgumentError, match="OSError: link down") as caught:
            accumulator.step({}, 1, 1)
        return caught.value.ranks, type(caught.value.__cause__)

    assert cluster(2, body) == [([1], type(None)), ([1], OSError)]
