"""Steps, loss terms, accumulators and clip_grad_norm_ on a GPU. The CPU gives the expected bits."""

import gc
import math

import numpy as np
import pytest
import torch

import gradcoord
from gradcoord import Accumulator, Shard
from gradcoord.torch import clip_grad_norm_

from gpu_support import (
    FLOATS,
    late,
    needs_card,
    noise,
    on_both,
    same,
    side_stream,
    torch_never_waits,
)

SIZES = [0, 1, 7, 1025, 100_003]
# A first call allocates and loads kernels, which waits for every stream and would hide a race.
TWICE = range(2)


@pytest.fixture(scope="module")
def job():
    with gradcoord.connect(world_size=1) as alone:
        yield alone


def norm_of(tensors):
    squares = (each.cpu().to_dense().double().square().flatten() for each in tensors)
    return math.sqrt(math.fsum(torch.cat(list(squares)).tolist()))


@on_both
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_norm_and_clipped_elements_have_the_cpus_bits(device, dtype):
    expected = [noise(size + 1, dtype=dtype, seed=size) for size in SIZES]
    # Without their first elements they are not aligned.
    given = [each.to(device, copy=True)[1:] for each in expected]
    expected = [each[1:] for each in expected]
    norm = norm_of(expected)
    result = gradcoord.clip(given, 30.0)
    assert result == gradcoord.clip(expected, 30.0)
    assert result.clipped and result.norm == pytest.approx(norm, rel=1e-15)
    assert all(map(same, given, expected))


@on_both
def test_factor_beyond_float32_gives_the_cpus_bits(device):
    """On a card it takes the byte-wise path."""
    expected = noise(5000, dtype=torch.bfloat16) * 2.0**100
    given = expected.to(device, copy=True)
    result = gradcoord.clip([given], 1e-12)
    assert result == gradcoord.clip([expected], 1e-12) and result.factor < 2.0**-128
    assert same(given, expected) and given.count_nonzero() > 4900


@on_both
def test_one_step_takes_cpu_and_gpu_tensors_of_all_types(job, device):
    expected = {str(i): noise(3001, dtype=FLOATS[i // 2], seed=i) for i in range(8)}
    given = {n: each.to(device if int(n) % 2 else "cpu", copy=True) for n, each in expected.items()}
    layout = job.declare([Shard(name, [3001]) for name in expected])
    result = layout.finish_step(given, 6.0, 3.0)
    assert result == layout.finish_step(expected, 6.0, 3.0) and result.clipped
    assert all(map(same, given.values(), expected.values()))


@on_both
def test_value_that_is_not_finite_is_named_and_nothing_is_written(device):
    given = {"good": torch.full((5000,), 3.0, device=device), "bad": noise(5000).to(device)}
    given["bad"][4321] = math.nan
    result = gradcoord.clip(given)
    assert (result.finite, result.nonfinite_partition) == (False, "bad")
    assert given["good"].eq(3).all()


@on_both
def test_step_follows_the_work_queued_on_a_side_stream(job, device):
    layout = job.declare([Shard("w", [50_000])])
    values = noise(50_000, dtype=torch.float16)
    wanted = torch.empty(50_000)
    expected = layout.clip({"w": values}, loss_scale=8, out={"w": wanted})
    values = values.to(device)
    for _ in TWICE:
        with side_stream(device):
            out = torch.zeros(50_000, device=device)
            assert layout.clip({"w": late(values)}, loss_scale=8, out={"w": out}) == expected
            assert same(out, wanted)


@on_both
def test_transposed_gradient_is_clipped_and_one_with_gaps_is_refused(device):
    expected = noise(30, 50)
    given = expected.to(device, copy=True)
    with pytest.raises(gradcoord.ArgumentError, match="not contiguous"):
        gradcoord.clip([given[:, ::2]])
    assert gradcoord.clip([given.T]) == gradcoord.clip([expected])
    assert same(given, expected)


@on_both
@pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
def test_loss_terms_have_the_cpus_exact_totals(device, dtype):
    values, normalizers = noise(9001, dtype=dtype), noise(9001, dtype=dtype, seed=1).abs()
    valid = noise(9001, seed=2) > 0
    values[~valid] = math.nan
    expected = gradcoord.LossTotals()
    expected.add_terms(values, normalizers, valid)
    values, normalizers, valid = (each.to(device) for each in (values, normalizers, valid))
    for _ in TWICE:
        totals = gradcoord.LossTotals()
        with side_stream(device):
            totals.add_terms(late(values), normalizers, valid)
        assert totals.to_bytes() == expected.to_bytes()


def microbatch(seed, device):
    """One tensor stays on the CPU, one has no gradient at first, and one never has."""
    return {
        "w": noise(70, 90, dtype=FLOATS[seed % 4], seed=seed).to(device),
        "host": noise(5, seed=seed).numpy(),
        "later": noise(33, seed=seed).to(device) if seed else None,
        "empty": torch.zeros(0, device=device),
        "unused": None,
    }


def accumulator_for_microbatches(**options):
    return Accumulator({"w": 6300, "host": 5, "later": 33, "empty": 0, "unused": 2}, 4, **options)


def feed(accumulator, seeds, device):
    return [accumulator.step(microbatch(seed, device), seed, 2.0) for seed in seeds][-1]


def check_window(result, expected, device):
    assert (result.norm, result.loss, result.clipped) == (expected.norm, expected.loss, True)
    for name in ("w", "later", "empty"):
        assert result.gradients[name].device.type == device
        assert same(result.gradients[name], expected.gradients[name])
    assert result.gradients["w"].shape == (70, 90)
    assert isinstance(result.gradients["host"], np.ndarray)
    assert result.gradients["host"].tolist() == expected.gradients["host"].tolist()
    assert result.gradients["unused"] is None


@on_both
@pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
def test_accumulator_keeps_each_sum_on_its_gradients_device(device, dtype):
    accumulator, plain = (accumulator_for_microbatches(dtype=dtype) for _ in range(2))
    addresses = set()
    for seeds in (range(4), range(4, 8)):
        result = feed(accumulator, seeds, device)
        check_window(result, feed(plain, seeds, "cpu"), device)
        addresses.add(result.gradients["w"].data_ptr())
    assert len(addresses) == 1, "the result is a copy"


@on_both
def test_saved_window_is_the_cpus_file_and_goes_on_in_a_new_or_a_used_accumulator(device, tmp_path):
    first, plain = accumulator_for_microbatches(), accumulator_for_microbatches()
    for accumulator, where, name in ((first, device, "given"), (plain, "cpu", "plain")):
        feed(accumulator, [0, 1], where)
        accumulator.save(tmp_path / name)
    assert (tmp_path / "given").read_bytes() == (tmp_path / "plain").read_bytes()
    expected = feed(plain, [2, 3], "cpu")
    feed(first, [7], device)
    for accumulator in (accumulator_for_microbatches(), first):
        accumulator.restore(tmp_path / "given")
        check_window(feed(accumulator, [2, 3], device), expected, device)


@on_both
def test_result_outlives_its_accumulator_and_a_move_of_the_sums(device):
    size = 1 << 22
    ones = torch.ones(size, device=device)
    accumulator = Accumulator({"w": size, "host": 1}, steps=1, max_norm=None)
    before = accumulator.step({"w": ones, "host": None}, 1, 1).gradients["w"]
    after = accumulator.step({"w": ones, "host": torch.ones(1)}, 1, 1).gradients["w"]
    del accumulator
    gc.collect()
    # This would take the memory, had it been freed.
    Accumulator({"w": size, "host": 1}, steps=1).step({"w": 5 * ones, "host": None}, 1, 1)
    assert before.eq(1).all() and after.eq(1).all()


@on_both
def test_accumulator_is_in_order_with_whichever_stream_is_current(device):
    accumulator = Accumulator({"w": 50_000}, steps=3, max_norm=None)
    ones = torch.ones(50_000, device=device)
    for _ in TWICE:
        for value in (2, 4):
            with side_stream(device):
                accumulator.step({"w": late(value * ones)}, 1, 1)
        assert accumulator.flush().gradients["w"].eq(3).all()


@on_both
@pytest.mark.parametrize("sync_on_last", [True, False])
def test_reduce_is_given_the_gradients_device_and_may_queue_work(job, device, sync_on_last):
    def reduce(local, shards):
        assert local["whole"].device.type == shards["w"].device.type == device
        shards["w"].copy_(late(local["whole"][:2]))

    layout = job.declare([Shard("w", [2])])
    accumulator = Accumulator(
        layout, 2, max_norm=None, reduce=reduce, inputs={"whole": 3}, sync_on_last=sync_on_last
    )
    for scale in (1, 2, 3):
        whole = scale * torch.tensor([3.0, 4.0, 9.0], device=device)
        accumulator.step({"whole": whole}, 1, 1)
        with side_stream(device):
            result = accumulator.backward_sum(1, 1, lambda _, g=whole: {"whole": late(g)}).window
            assert result.gradients["w"].tolist() == [3 * scale, 4 * scale]
        assert result.norm == 5 * scale


@needs_card
def test_accumulator_refuses_a_gradient_that_has_changed_its_device():
    accumulator = Accumulator({"w": 2}, max_norm=None)
    accumulator.step({"w": torch.ones(2, device="cuda")}, 1, 1)
    with pytest.raises(gradcoord.ArgumentError, match=r"is on cpu, and .* its sums on cuda:0"):
        accumulator.step({"w": torch.ones(2)}, 1, 1)
    assert accumulator.flush().gradients["w"].tolist() == [1, 1]


@needs_card
def test_cupy_arrays_are_clipped_and_accumulated():
    cupy = pytest.importorskip("cupy")
    expected = noise(40, 50).numpy()
    given = cupy.asarray(expected)
    assert gradcoord.clip([given]) == gradcoord.clip([expected])
    assert np.array_equal(given.get(), expected)
    result = Accumulator({"w": 2000}, 1, max_norm=None).step({"w": given}, 1, 2)
    assert isinstance(result.gradients["w"], cupy.ndarray)
    assert np.array_equal(result.gradients["w"].get(), expected / 2)


@needs_card
def test_cupy_array_on_a_stream_of_its_own_is_clipped_when_the_call_returns():
    cupy = pytest.importorskip("cupy")
    for _ in TWICE:
        with cupy.cuda.Stream(non_blocking=True):
            given = cupy.full(1 << 26, 2.0, "float32")
            assert gradcoord.clip([given], 1 << 13, 0).norm == 1 << 14
            assert given[-1].item() == 1


def holding(gradients):
    parameters = [
        torch.zeros(each.shape, dtype=each.dtype, device=each.device) for each in gradients
    ]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    return parameters


def check_clip(gradients, max_norm=30.0):
    """Against float64 arithmetic, within the rounding of each type."""
    before = [each.cpu().to_dense().double().clone() for each in gradients]
    expected = norm_of(before)
    norm = clip_grad_norm_(holding(gradients), max_norm)
    assert norm.device == gradients[0].device
    assert norm.item() == pytest.approx(expected, rel=2 * torch.finfo(norm.dtype).eps)
    assert expected > max_norm
    for gradient, old in zip(gradients, before, strict=True):
        limits = torch.finfo(gradient.dtype)
        torch.testing.assert_close(
            gradient.cpu().to_dense().double(),
            old * (max_norm / (expected + 1e-6)),
            rtol=4 * limits.eps,
            atol=limits.tiny * limits.eps,
        )


@on_both
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_clip_grad_norm_matches_float64(device, dtype):
    check_clip([noise(size, dtype=dtype, seed=size).to(device) for size in SIZES])


@on_both
@pytest.mark.parametrize("kind", ["mixed", "gaps", "sparse", "channels_last"])
def test_clip_grad_norm_does_not_overflow_whatever_the_gradients_are_like(device, kind):
    # torch's own norm of these is infinite.
    huge = (noise(4, 6, 8, 10) * 1e25).to(device)
    other = {
        "mixed": lambda: huge.to("cpu", copy=True),
        "gaps": lambda: huge.clone()[..., ::2],
        "sparse": lambda: huge.relu().to_sparse(),
        "channels_last": lambda: huge.clone(memory_format=torch.channels_last),
    }[kind]()
    check_clip([huge, other])


@on_both
def test_clip_grad_norm_uses_the_current_stream_and_torch_never_waits(device):
    values = torch.tensor([3.0, 4.0], device=device)
    for _ in TWICE:
        with side_stream(device):
            parameters = holding([late(values)])
            with torch_never_waits(device):
                norm = clip_grad_norm_(parameters, 1.0)
            assert norm.item() == 5
            assert parameters[0].grad.tolist() == pytest.approx([0.6, 0.8])
