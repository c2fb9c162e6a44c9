"""The Python package on DLPack arrays of the emulated GPUs. The CPU gives the expected bits."""

import gc
import math

import numpy as np
import pytest
from emulated_extension import emulation, gradcoord

FLOATS = ["float16", "float32", "float64"]
CUDA = 2  # DLPack's number for it.


@pytest.fixture(scope="module")
def job():
    with gradcoord.connect(world_size=1) as alone:
        yield alone


def noise(size, dtype="float32", seed=0):
    random = np.random.default_rng(seed)
    return (random.normal(size=size) * 2.0 ** random.integers(-10, 4, size)).astype(dtype)


def on_gpu(values, device=0, stream=0):
    """It holds rubbish until something waits for the stream."""
    array = emulation.empty_like(values, device)
    emulation.upload(array, values, stream)
    return array


def same(array, expected, stream=0):
    copy = np.empty_like(expected)
    emulation.download(copy, array, stream)
    return copy.tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", FLOATS)
def test_norm_and_clipped_elements_have_the_cpus_bits(dtype):
    expected = [noise(size, dtype, seed=size) for size in (1, 7, 1025, 9001)]
    given = [on_gpu(each) for each in expected]
    norm = math.sqrt(math.fsum(np.concatenate(expected).astype("float64") ** 2))
    result = gradcoord.clip(given, 30.0)
    assert result == gradcoord.clip(expected, 30.0)
    assert result.clipped and result.norm == pytest.approx(norm, rel=1e-15)
    assert all(map(same, given, expected))


def test_one_step_takes_the_cpu_and_two_gpus(job):
    expected = {dtype: noise(3001, dtype) for dtype in FLOATS}
    given = {
        "float16": on_gpu(expected["float16"], 1),
        "float32": expected["float32"].copy(),
        "float64": on_gpu(expected["float64"], 0),
    }
    layout = job.declare([gradcoord.Shard(name, [3001]) for name in expected])
    result = layout.finish_step(given, 6.0, 3.0)
    assert result == layout.finish_step(expected, 6.0, 3.0) and result.clipped
    assert given.pop("float32").tobytes() == expected["float32"].tobytes()
    assert all(same(given[name], expected[name]) for name in given)


def test_value_that_is_not_finite_is_named_and_nothing_is_written():
    good, bad = noise(5000), noise(5000, seed=1)
    bad[4321] = math.nan
    given = {"good": on_gpu(good), "bad": on_gpu(bad)}
    result = gradcoord.clip(given)
    assert (result.finite, result.nonfinite_partition) == (False, "bad")
    assert same(given["good"], good)


def test_bare_capsules_as_torch_gives_follow_its_current_stream(job, monkeypatch):
    stream = emulation.new_stream(1)
    monkeypatch.setattr("gradcoord._arrays.torch_stream", {1: stream}.__getitem__)
    sample = emulation.empty_like(noise(1), 1)
    monkeypatch.setattr("gradcoord._arrays.torch_capsule", sample.__dlpack__)
    layout = job.declare([gradcoord.Shard("w", [5000])])
    values, wanted = noise(5000, "float16"), np.empty(5000, "float32")
    expected = layout.clip({"w": values}, loss_scale=8, out={"w": wanted})
    # A first call may allocate, which can wait for every stream.
    for _ in range(2):
        out = emulation.empty_like(wanted, 1)
        given = on_gpu(values, 1, stream)
        result = layout.clip({"w": given.__dlpack__()}, loss_scale=8, out={"w": out.__dlpack__()})
        assert result == expected
        assert same(out, wanted, stream)


class OwnStream:
    """Stands for a library that works on a stream that it does not show, with DLPack 0.x."""

    def __init__(self, values):
        self.stream = emulation.new_stream(0)
        self.array = on_gpu(values, 0, self.stream)
        self._scratch = np.empty_like(values)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, stream=-1):
        if stream == 1:
            emulation.download(self._scratch, self.array, self.stream)  # Waits for its own work.
        return self.array.__dlpack__()


class Mutable(OwnStream):
    """As CuPy 13, it says by an older protocol that it can be written."""

    @property
    def __cuda_array_interface__(self):
        return {"data": (emulation.address(self.array), False)}


def test_array_on_a_hidden_stream_is_clipped_by_the_time_that_the_call_returns():
    for _ in range(2):
        expected = noise(5000)
        given = Mutable(expected)
        assert gradcoord.clip([given]) == gradcoord.clip([expected])
        assert same(given.array, expected, given.stream)


def test_immutable_array_is_refused_for_writing_and_may_be_reused_after_any_reading(job):
    layout = job.declare([gradcoord.Shard("w", [2])])
    values, rubbish = np.float32([3, 4]), np.float32([9, 9])

    def read_and_reuse(call):
        given = OwnStream(values)
        result = call({"w": given})
        emulation.upload(given.array, rubbish, given.stream)
        assert same(given.array, rubbish, given.stream)
        return result

    with pytest.raises(gradcoord.ArgumentError, match="may be read-only"):
        read_and_reuse(layout.clip)
    assert read_and_reuse(layout.measure).norm == 5
    out = emulation.empty_like(values, 0)
    accumulator = gradcoord.Accumulator({"w": 2}, max_norm=None)
    for _ in range(2):
        read_and_reuse(lambda given: layout.clip(given, None, loss_scale=2, out={"w": out}))
        assert same(out, values / 2)
        read_and_reuse(lambda given: accumulator.step(given, 1, 1))
    assert same(accumulator.flush().gradients["w"], values)


class NoStream(OwnStream):
    def __dlpack__(self):
        return self.array.__dlpack__()


class NoDevice(OwnStream):
    __dlpack_device__ = None


def capsule(values):
    return on_gpu(values).__dlpack__(max_version=(1, 0))


@pytest.mark.parametrize("make", [NoStream, NoDevice, capsule])
def test_array_whose_stream_is_unknown_is_not_even_read(make):
    with pytest.raises(gradcoord.ArgumentError, match="its stream is unknown"):
        gradcoord.clip([make(noise(3))], write=False)
    with pytest.raises(gradcoord.ArgumentError, match="its stream is unknown"):
        gradcoord.LossTotals().add_terms(make(noise(3)))


def test_loss_terms_have_the_cpus_exact_totals():
    values, normalizers, valid = noise(9001), abs(noise(9001, seed=1)), noise(9001, seed=2) > 0
    values[~valid] = math.nan
    totals, expected = gradcoord.LossTotals(), gradcoord.LossTotals()
    expected.add_terms(values, normalizers, valid)
    totals.add_terms(on_gpu(values), on_gpu(normalizers), on_gpu(valid))
    assert totals.to_bytes() == expected.to_bytes()


def feed(accumulator, seeds, place):
    for seed in seeds:
        gradients = {"w": place(noise(6300, FLOATS[seed % 3], seed)), "host": noise(5, seed=seed)}
        result = accumulator.step(gradients, seed, 2.0)
    return result


@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_window_stays_on_its_gpu_is_saved_as_the_cpus_and_outlives_its_accumulator(dtype, tmp_path):
    def run(place, path):
        first, second = (gradcoord.Accumulator({"w": 6300, "host": 5}, dtype=dtype) for _ in "12")
        feed(first, [0, 1], place)
        first.save(path)
        second.restore(path)
        return feed(second, [2, 3], place)

    result = run(lambda values: on_gpu(values, 1), tmp_path / "gpu")
    expected = run(np.asarray, tmp_path / "cpu")
    gc.collect()
    assert (tmp_path / "gpu").read_bytes() == (tmp_path / "cpu").read_bytes()
    assert (result.norm, result.loss, result.clipped) == (expected.norm, expected.loss, True)
    assert result.gradients["w"].__dlpack_device__() == (CUDA, 1)
    assert same(result.gradients["w"], expected.gradients["w"])
    assert result.gradients["host"].tolist() == expected.gradients["host"].tolist()


def test_reduce_is_given_arrays_on_the_gradients_gpu(job):
    whole, part = np.float32([3, 4, 9]), np.float32([3, 4])

    def reduce(local, shards):
        assert same(local["whole"], whole)
        assert shards["w"].__dlpack_device__() == (CUDA, 1)
        emulation.upload(shards["w"], part, 0)

    layout = job.declare([gradcoord.Shard("w", [2])])
    accumulator = gradcoord.Accumulator(
        layout, 1, max_norm=None, reduce=reduce, inputs={"whole": 3}
    )
    result = accumulator.step({"whole": on_gpu(whole, 1)}, 1, 1)
    assert result.norm == 5 and same(result.gradients["w"], part)


def test_accumulator_refuses_a_gradient_that_has_changed_its_device():
    ones = np.ones(2, "float32")
    accumulator = gradcoord.Accumulator({"w": 2}, max_norm=None)
    accumulator.step({"w": on_gpu(ones)}, 1, 1)
    with pytest.raises(gradcoord.ArgumentError, match=r"is on cpu, and .* its sums on cuda:0"):
        accumulator.step({"w": ones}, 1, 1)
    assert same(accumulator.flush().gradients["w"], ones)


def test_failed_cuda_call_is_raised_and_the_next_step_works():
    given = on_gpu(np.float32([3, 4]))
    emulation.fail_next_call()
    with pytest.raises(gradcoord.ArgumentError, match="an emulated failure"):
        gradcoord.clip([given])
    assert gradcoord.clip([given]).norm == 5
