"""Saving and restoring a Stepper's window."""

import struct
import zlib
from pathlib import Path

import pytest
import torch
from stepper_support import (
    MAX_NORM,
    Model,
    Reference,
    batches,
    failure_of,
    loss_of,
    run_window,
    whole,
)
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as Ddp

import gradcoord
from gradcoord import ArgumentError
from gradcoord.torch import Stepper

from ranks import run_ranks

VERSION_1 = Path(__file__).parents[1] / "data" / "torch-window-v1"


def linear(outputs=2, dtype=torch.float32, **options):
    model = nn.Linear(2, outputs, bias=False, dtype=dtype)
    nn.init.ones_(model.weight)
    return model, Stepper(model, max_norm=None, **options)


def add(stepper, model, inputs, weight):
    stepper.backward(model(torch.tensor(inputs, dtype=model.weight.dtype)).sum(), weight, 1)


def test_version_1_stays_readable():
    # One step with the inputs [3, 4], then a microbatch with [1, 2] and the weight 1.5.
    model, stepper = linear(loss_scale=2.0)
    stepper.restore(VERSION_1)
    assert stepper.stats == gradcoord.AccumulatorStats(1, 2, 0, 50**0.5, 50**0.5)
    model.zero_grad()
    add(stepper, model, [3.0, 6.0], 2.5)
    result = stepper.finish()
    assert (result.loss, result.weight, result.count, result.microbatches) == (6, 4, 2, 2)
    assert model.weight.grad.tolist() == [[1, 2], [1, 2]]


def resealed(data):
    return data[:-4] + struct.pack("<I", zlib.crc32(data[:-4]))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "truncated"),
        (lambda data: data[:-9], "truncated"),
        (lambda data: b"PK" + data, "not a file of gradcoord's"),
        (lambda data: data[:-6] + b"\1" + data[-5:], "checksum"),
        (lambda data: VERSION_1.with_name("window-v1").read_bytes(), 'kind "window"'),
        (lambda data: resealed(data[:24] + b"\2" + data[25:]), "version 2"),
        (lambda data: resealed(data[:28] + b"\xff\xff" + data[30:]), "malformed"),
        (lambda data: resealed(data.replace(b'"updates": 1', b'"updates":-1')), "updates is -1"),
        (lambda data: resealed(data.replace(b'[["weight"', b'[["height"')), "malformed"),
        (lambda data: resealed(data.replace(b'32", 0]', b'32", 7]')), "malformed"),
    ],
)
def test_a_damaged_file_replaces_nothing(tmp_path, damage, message):
    path = tmp_path / "window"
    path.write_bytes(damage(VERSION_1.read_bytes()))
    model, stepper = linear(loss_scale=2.0)
    add(stepper, model, [2.0, 4.0], 2)
    with pytest.raises(ArgumentError, match=f'cannot load "{path}": .*{message}'):
        stepper.restore(path)
    assert stepper.finish().weight == 2 and model.weight.grad.tolist() == [[1, 2], [1, 2]]
    assert stepper.stats.updates == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_scale": 4.0}, "loss scale is 2.0 in the file, but 4.0 here"),
        ({"outputs": 3}, r'parameter "weight" is shard 0 of 1 of \[2, 2\] in the file'),
        ({"dtype": torch.float64}, 'gradient of "weight" is 16 bytes of torch.float32'),
        ({"normalize": "steps"}, "normalize is weight in the file, but steps here"),
    ],
)
def test_another_steppers_file_is_refused(options, message):
    with pytest.raises(ArgumentError, match=message):
        linear(**{"loss_scale": 2.0} | options)[1].restore(VERSION_1)


def test_a_failed_save_keeps_the_last_file_and_the_window(tmp_path):
    path = tmp_path / "window"
    model, stepper = linear()
    stepper.save(path)
    before = path.read_bytes()
    add(stepper, model, [2.0, 4.0], 2)
    (tmp_path / "window.tmp").mkdir()
    with pytest.raises(ArgumentError, match="cannot save"):
        stepper.save(path)
    assert path.read_bytes() == before
    assert stepper.finish().weight == 2 and model.weight.grad.tolist() == [[1, 2], [1, 2]]


def build(engine):
    model = Model(torch.bfloat16 if engine == "bfloat16" else torch.float32)
    model.embed.sparse = engine == "sparse"
    if engine == "fsdp":
        mesh = init_device_mesh("cpu", (2,))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
    wrapped = model if engine in ("fsdp", "summed") else Ddp(model)
    return model, wrapped, Stepper(wrapped, MAX_NORM, summed=["*"] * (engine == "summed"))


def save_and_resume(rank, folder):
    for engine in ("ddp", "uneven", "sparse", "bfloat16", "fsdp", "summed"):
        path = folder / f"{engine}.{rank}"
        data = [batches(0, 0, 4), batches(0, 1, 2 if engine == "uneven" else 4)]
        model, wrapped, stepper = build(engine)
        for index, each in enumerate(stepper.window(data[rank])):
            stepper.backward(*loss_of(wrapped, each))
            if index == 1:
                stepper.save(path)
        result = stepper.finish()
        if engine != "bfloat16":
            Reference().step(data[0] + data[1]).compare(result, model)
        resumed, wrapped, stepper = build(engine)
        stepper.restore(path)
        assert run_window(stepper, wrapped, data[rank][stepper.microbatches :]) == result, engine
        for ours, theirs in zip(resumed.parameters(), model.parameters(), strict=True):
            if theirs.grad is not None:
                assert ours.grad.layout == theirs.grad.layout
                assert torch.equal(whole(ours.grad).to_dense(), whole(theirs.grad).to_dense())
    model, wrapped, stepper = build("ddp")
    stepper.backward(*loss_of(wrapped, data[rank][0]))
    failures = [
        failure_of(stepper.restore, folder / name)
        for name in (["ddp.0", "missing"][rank], ["ddp.0", "uneven.1"][rank], "ddp.0")
    ]
    Reference().step([data[0][0], data[1][0]]).compare(stepper.finish(), model)
    return failures


def test_ranks_resume_to_the_same_bits_or_all_refuse(tmp_path):
    for missing, mixed, swapped in run_ranks(save_and_resume, 2, tmp_path):
        assert "No such file" in missing[1] and missing[2] == [1]
        assert "another save" in mixed[1] and mixed[2] == [0, 1]
        assert "the rank is 0 in the file, but 1 here" in swapped[1] and swapped[2] == [1]
