"""Layouts and steps, on NumPy arrays and torch tensors."""

import ctypes
import json
import math
import types
from pathlib import Path

import numpy as np
import pytest
import torch

import gradcoord
from gradcoord import Shard

CASES = json.loads((Path(__file__).parents[2] / "data" / "steps.json").read_text())
SETTINGS = ("max_norm", "epsilon", "loss_scale", "loss_replicas")


@pytest.fixture
def layout():
    with gradcoord.connect() as job:
        yield job.declare([Shard("w", [2, 3])])


def run_case(job, case, library):
    own = case["ranks"][job.rank]
    dtype = getattr(torch, case["dtype"])
    tensors = {
        shard["name"]: torch.tensor([float(v) for v in shard["values"]], dtype=torch.float64).to(
            dtype
        )
        for shard in own["shards"]
        if shard["values"] is not None
    }
    gradients = tensors if library == "torch" else {n: t.numpy() for n, t in tensors.items()}
    arguments = {key: own[key] for key in own if key != "shards"}
    arguments |= {key: case[key] for key in SETTINGS if key in case}
    try:
        layout = job.declare(
            Shard(**{key: shard[key] for key in shard if key != "values"})
            for shard in own["shards"]
        )
        step = layout.finish_step if "weight" in own else layout.clip
        return step(gradients, **arguments), list(tensors.values())
    except gradcoord.Error as error:
        return error, None


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_every_reference_case(cluster, library):
    for case in CASES:
        if (library, case["dtype"]) == ("numpy", "bfloat16"):
            continue
        expect = case["expect"]
        ranks = cluster(len(case["ranks"]), lambda job, case=case: run_case(job, case, library))
        for rank, (result, tensors) in enumerate(ranks):
            if "error" in expect:
                assert type(result).__name__ == expect["error"], case["name"]
            elif not expect["finite"]:
                assert result.nonfinite_ranks == expect["nonfinite_ranks"], case["name"]
                assert not (result.finite or math.isfinite(result.norm)), case["name"]
            else:
                assert (result.clipped, result.maximum) == (expect["clipped"], expect["maximum"])
                wanted = float(expect["norm"]), expect.get("loss", 0)
                assert (result.norm, result.loss) == pytest.approx(wanted, rel=5e-16, abs=0)
                given = [values for values in expect["gradients"][rank] if values is not None]
                for tensor, values in zip(tensors, given, strict=True):
                    info = torch.finfo(tensor.dtype)
                    ulps = {"rel": 2 * info.eps, "abs": 2 * info.eps * info.tiny}
                    assert tensor.tolist() == pytest.approx(values, **ulps), case["name"]


SIX = [1.0, 2.0, 2.0, 4.0, 0.0, 0.0]  # Its norm is 5.


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.array(SIX, np.float32).reshape(2, 3).T,
        lambda: np.frombuffer(bytearray(b"x" + np.array(SIX).tobytes()), np.float64, offset=1),
        lambda: torch.tensor([9.0, *SIX])[1:],
        lambda: torch.tensor(SIX).reshape(1, 2, 3, 1).to(memory_format=torch.channels_last),
        lambda: torch.nn.Parameter(torch.tensor(SIX)),
        lambda: torch.tensor(SIX)._neg_view(),
    ],
)
def test_dense_array_in_any_order_is_scaled_in_place(layout, make):
    gradient = make()
    assert layout.clip({"w": gradient}, max_norm=2.5, epsilon=0).norm == 5
    assert (gradient * 2).tolist() == make().tolist()


def read_only():
    array = np.ones(6)
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("make", "fact"),
    [
        (lambda: np.ones(6, np.int32), "is int32; it must be float16"),
        (lambda: torch.ones(6, dtype=torch.complex64), "is complex64"),
        (lambda: np.ones(6, ">f4"), "byte order"),
        (lambda: [1.0] * 6, "is of type list"),
        (lambda: np.ones(12)[::2], "not contiguous"),
        (lambda: np.ones(6)[::-1], "not contiguous"),
        (lambda: torch.ones(1).expand(6), "not contiguous"),
        (lambda: torch.ones(6).to_sparse(), "cannot be shared"),
        (lambda: torch.ones(6, device="meta"), "cannot be shared"),
        (lambda: torch._subclasses.FakeTensorMode().from_tensor(torch.ones(6)), "no memory"),
        (lambda: np.ma.array(np.ones(6), mask=True), "mask would be ignored"),
        (read_only, "read-only"),
        (lambda: np.ones(5), "has 5 elements; expected 6"),
    ],
)
def test_one_ranks_bad_gradient_is_named_on_all_and_nothing_is_written(cluster, make, fact):
    def body(job):
        layout = job.declare([Shard(f"good{job.rank}", [1]), Shard("w", [6], replicas=2)])
        good = np.array([7.0])
        with pytest.raises(gradcoord.ArgumentError, match=f'"w".*{fact}') as caught:
            layout.clip({f"good{job.rank}": good, "w": make() if job.rank else np.ones(6)})
        assert (caught.value.ranks, good[0]) == ([1], 7)
        return layout.measure({f"good{job.rank}": good, "w": None}).maximum

    assert cluster(2, body) == [7, 7]


@pytest.mark.parametrize(
    ("arguments", "fact"),
    [
        ({"weight": "5"}, "weight is '5'"),
        ({"weight": None}, "give both loss_sum and weight"),
        ({"loss_sum": torch.ones(2)}, "loss_sum is tensor"),
        ({"count": 1.5}, "count is 1.5"),
        ({"count": 2**63}, "64-bit"),
        ({"max_norm": 0}, "max_norm is 0"),
        ({"replica_check": "loud"}, '"error", "warn" or "off"'),
        ({"gradients": [np.ones(1)]}, "dict of arrays"),
        ({"gradients": {1: np.ones(1)}}, "name is 1"),
        ({"out": {"x": np.ones(1)}}, "buffer for 'x'"),
    ],
)
def test_one_ranks_bad_argument_fails_the_step_for_all(cluster, arguments, fact):
    def body(job):
        layout = job.declare([])
        good = {"gradients": {}, "loss_sum": torch.ones(1, requires_grad=True), "weight": 2}
        with pytest.raises(gradcoord.ArgumentError, match=fact) as caught:
            layout.finish_step(**good | (arguments if job.rank else {}))
        assert caught.value.ranks == [1]
        return layout.finish_step(**good, count=2**61 + 1).count

    assert cluster(2, body) == [2**62 + 2] * 2


@pytest.mark.parametrize(
    ("shard", "fact"),
    [
        (Shard("w", shape=3), 'the shape of partition "w" is 3'),
        (Shard("w", shape=[1.5]), 'a length of partition "w" is 1.5'),
        (Shard("w", replicas=2**31), 'replicas of partition "w"'),
        (Shard("w", frozen="no"), 'frozen of partition "w"'),
        ("w", "it must be a gradcoord.Shard"),
    ],
)
def test_malformed_shard_is_a_layout_error_on_all(cluster, shard, fact):
    def body(job):
        with pytest.raises(gradcoord.LayoutError, match=fact) as caught:
            job.declare([shard] if job.rank else [])
        return caught.value.ranks

    assert cluster(2, body) == [[1], [1]]


@pytest.mark.skipif(Path("/dev/nvidiactl").exists(), reason="it needs a machine with no GPU")
def test_gpu_tensor_is_given_torchs_stream_and_never_falls_back_to_the_cpu(layout, monkeypatch):
    asked = []

    def current_stream(device):
        asked.append(device)
        return types.SimpleNamespace(cuda_stream=1234)

    monkeypatch.setattr(torch.cuda, "current_stream", current_stream)
    values = torch.tensor(SIX)
    capsule = torch.utils.dlpack.to_dlpack(values)
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    (ctypes.c_int32 * 2).from_address(tensor + 8)[:] = [2, 3]  # DLTensor.device: CUDA, number 3.
    with pytest.raises(gradcoord.ArgumentError, match="cannot use a GPU"):
        layout.clip({"w": capsule})
    assert (asked, values.tolist()) == ([3], SIX)


def test_read_only_array_can_be_measured_and_clipped_into_another(layout):
    out = np.empty(6, np.float32)
    assert layout.measure({"w": read_only()}).maximum == 1
    layout.clip({"w": read_only()}, max_norm=None, loss_scale=4, out={"w": out})
    assert out.tolist() == [0.25] * 6


def test_out_must_be_laid_out_as_its_gradient(layout):
    gradient = torch.tensor(SIX).reshape(3, 2).T
    with pytest.raises(gradcoord.ArgumentError, match="not laid out as its gradient"):
        layout.clip({"w": gradient}, out={"w": torch.empty(2, 3)})
    with pytest.raises(gradcoord.ArgumentError, match="resolve_neg"):
        layout.clip({"w": gradient._neg_view()}, out={"w": torch.empty_like(gradient)})
    out = torch.empty_like(gradient)
    layout.clip({"w": gradient}, max_norm=2.5, epsilon=0, out={"w": out})
    assert torch.equal(out * 2, gradient)


def test_padded_buffer_must_be_row_major(cluster):
    def body(job):
        layout = job.declare([Shard("w", [7], job.rank, 2)])
        with pytest.raises(gradcoord.ArgumentError, match="padding is not at its end") as caught:
            layout.measure({"w": np.ones((2, 2)).T})
        return caught.value.ranks

    assert cluster(2, body) == [[1], [1]]


def test_balance_takes_a_sum_of_microbatches_and_refuses_their_average(cluster):
    def body(job):
        layout = job.declare([Shard("w", [6], job.rank, 2), Shard("mask", [2], replicas=2)])
        balance = layout.check_balance(edited=["mask"])

        def step(divisor):
            assert balance.due == ["w"]
            balance.add("w", np.full(6, 9.0))
            balance.clear()
            for _ in range(2):
                balance.add("w", np.array(SIX, float) * (job.rank + 1))
            shard = np.array(SIX, float)[3 * job.rank :][:3] * 6 / divisor
            return layout.finish_step({"w": shard, "mask": np.zeros(2)}, 1.0, 3.0).norm

        with pytest.raises(gradcoord.BalanceError, match=r'"w".* 0\.5 times') as caught:
            step(2)
        return caught.value.ranks, step(1)

    assert cluster(2, body) == [([0, 1], 5.0)] * 2


def test_balance_needs_the_place_of_uneven_shards_and_forgets_a_refused_step(cluster):
    def body(job):
        first, end = [(0, 4), (4, 6)][job.rank]
        layout = job.declare([Shard("w", [6], job.rank, 2, elements=end - first)])
        with pytest.raises(gradcoord.ArgumentError, match="needs `first`"):
            layout.check_balance()
        balance = layout.check_balance(first={"w": first})

        def step(weight):
            balance.add("w", np.array(SIX, float))
            return layout.finish_step({"w": np.array(SIX[first:end], float) * 2}, 1.0, weight).norm

        with pytest.raises(gradcoord.ArgumentError, match="weight"):
            step("one" if job.rank == 1 else 1.0)
        return step(1.0)

    assert cluster(2, body) == [5.0, 5.0]


def test_balance_refuses_a_gradient_in_another_order(layout):
    layout.check_balance().add("w", np.ones((3, 2)))
    with pytest.raises(gradcoord.ArgumentError, match='"w" is not row-major'):
        layout.finish_step({"w": np.ones((3, 2)).T}, 1.0, 1.0)


def test_without_write_the_caller_gets_the_factor(layout):
    gradient = np.array(SIX, np.float16) * 8
    result = layout.finish_step(
        {"w": gradient}, 1.0, 2.0, max_norm=1.25, epsilon=0, loss_scale=8, write=False
    )
    assert (result.norm, result.factor, result.clipped) == (2.5, 0.5 / 16, True)
    assert (gradient / 8).tolist() == SIX


def test_saved_layout_is_declared_again(layout, tmp_path):
    layout.save(tmp_path / "läyout")
    restored = layout.group.restore_layout(tmp_path / "läyout")
    assert restored.shards == layout.shards == (Shard("w", (2, 3)),)
    with pytest.raises(gradcoord.Error, match="absent"):
        layout.group.restore_layout(tmp_path / "absent")


def test_clip_alone_has_the_bits_of_a_layouts_clip(layout):
    gradient = np.random.default_rng(1).standard_normal(6).astype(np.float32) * 1e25
    pieces = [gradient[:4].copy(), None, torch.from_numpy(gradient[4:].copy())]
    assert gradcoord.clip(pieces) == layout.clip({"w": gradient})
    assert [*pieces[0].tolist(), *pieces[2].tolist()] == gradient.tolist()


def test_clip_alone_names_what_is_wrong_and_writes_nothing():
    gradient = np.array(SIX)
    with pytest.raises(gradcoord.ArgumentError, match='"0" and "1" overlap'):
        gradcoord.clip([gradient, gradient[5:]])
    assert gradcoord.clip([gradient] * 4, write=False).norm == 10
    result = gradcoord.clip({"a": gradient, "b": np.array([math.inf])})
    assert (result.finite, result.nonfinite_partition) == (False, "b")
    assert gradient.tolist() == SIX
